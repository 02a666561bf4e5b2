# rollmill run examples/agents/sweep.yaml --simulate
name: agents
suites: [{use: office, limit: 12}]
repeats: 2
endpoints:
  local: {base_url: "http://127.0.0.1:8000/v1"}
agent: {model: Qwen/Qwen3-32B, models: {critic: Qwen/Qwen3-8B}, max_steps: 120}
user: {model: Qwen/Qwen3-32B}
matrix:
  agent.strategy: [tool-calling, ./plan_first.py, ./check_before_writing.py, ./compact_history.py]
