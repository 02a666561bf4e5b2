# Try it without a key or a server:  rollmill run sweep.yaml --simulate
name: refunds
suites:
  - use: ./suite.py              # or a built-in one, such as tau-bench:airline
repeats: 8                       # one success says little about an agent

endpoints:
  local:                         # any server with OpenAI's chat API
    base_url: http://127.0.0.1:8000/v1
    # api_key_env: MY_KEY        # the variable's name, never the key
    # limits: {rpm: 600, tpm: 200000}
models:
  big: {endpoint: local, name: Qwen/Qwen3-32B}
  small: {endpoint: local, name: Qwen/Qwen3-8B}
# For gpt-..., claude-... or gemini-..., delete `endpoints` and `models` and put those names in the matrix.

matrix:                          # the arms are the product; the first is the baseline
  agent.model: [big, small]
  agent.temperature: [0, 0.7]

# run: {concurrency: 256, budget_usd: 5}
