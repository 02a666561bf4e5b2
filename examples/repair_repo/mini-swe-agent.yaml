# In this folder:  python3 -m venv mini && mini/bin/pip install mini-swe-agent
name: repair-repo-mini
suites: [./suite.py]
endpoints:
  local: {base_url: "http://127.0.0.1:8000/v1"}
agent:
  model: Qwen/Qwen3-32B
  command: ["{dir}/mini/bin/mini", --yolo, --exit-immediately, -m, "openai/{ROLLMILL_MODEL}", -t, "{ROLLMILL_PROMPT}"]
  env: {MSWEA_CONFIGURED: "true", MSWEA_COST_TRACKING: ignore_errors}
  timeout: 900
