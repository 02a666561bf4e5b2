# rollmill run examples/repair_repo/sweep.yaml --simulate
name: repair-repo
suites: [./suite.py]
repeats: 8
endpoints:
  local: {base_url: "http://127.0.0.1:8000/v1"}
agent: {model: Qwen/Qwen3-32B}
