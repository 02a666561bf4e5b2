# Try it without a key:    rollmill run sweep.yaml --simulate
# Then name your endpoint and model below, and leave out --simulate.
name: starter
suites:
  - use: ./suite.py
repeats: 4
endpoints:
  mine:
    api: openai-chat                    # or openai-responses, anthropic
    base_url: http://127.0.0.1:8000/v1
    # api_key_env: MY_KEY               # the variable's name, never its value
models:
  main: {endpoint: mine, name: your-model-name}
agent: {model: main}
matrix:                                 # each combination is an arm of the comparison
  agent.temperature: [0, 0.7]
