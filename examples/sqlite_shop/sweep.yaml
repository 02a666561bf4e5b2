# rollmill run examples/sqlite_shop/sweep.yaml --simulate
name: sqlite-shop
suites: [./suite.py]
repeats: 4
endpoints:
  local: {base_url: "http://127.0.0.1:8000/v1"}
agent: {model: Qwen/Qwen3-32B}
