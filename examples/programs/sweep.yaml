# pip install '.[mcp]' openai-agents anthropic
# rollmill run examples/programs/sweep.yaml --simulate
name: programs
suites: [{use: office, limit: 4}]
agent: {model: large, timeout: 900}
matrix:
  agent.command:
    built-in: null
    openai-agents: ["{python}", "{dir}/with_openai_agents.py"]
    anthropic: ["{python}", "{dir}/with_anthropic.py"]
