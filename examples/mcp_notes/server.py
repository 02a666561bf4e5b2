"""An MCP server that keeps notes in memory. Each trial starts a process of its own, so each has its own notes."""

import json

from mcp.server.mcpserver import MCPServer

server = MCPServer("notes", log_level="ERROR")
notes = {}


@server.tool()
def write(key: str, text: str) -> str:
    """Write a note, such as the key "bread" with the text "stale"."""
    notes[key] = text
    return "Saved."


@server.tool()
def dump_state() -> str:
    """Only rollmill calls this, to grade the trial."""
    return json.dumps({"notes": notes})


server.run()
