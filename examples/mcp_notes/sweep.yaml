# pip install '.[mcp]'
# rollmill run examples/mcp_notes/sweep.yaml --simulate
name: mcp-notes
suites:
  - use: mcp
    task_file: notes.yaml
    command: ["{python}", server.py]
    state_tool: dump_state
    system: You keep the household's notes.
repeats: 2
endpoints:
  local: {base_url: "http://127.0.0.1:8000/v1"}
agent: {model: Qwen/Qwen3-32B}
