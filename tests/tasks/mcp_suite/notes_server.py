"""A real MCP server for the tests. With a file descriptor as its argument it serves HTTP on that socket."""

import json
import os
import socket
import subprocess
import sys
import time

import uvicorn
from mcp import MCPError
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from starlette.responses import Response

server = MCPServer("notes", log_level="ERROR")
sessions = {}


def own(ctx):
    request = ctx.request_context.request
    shared = request is None or "shared" in request.query_params
    return sessions.setdefault(None if shared else request.headers["mcp-session-id"], {"notes": {}, "golden": None})


@server.tool(name="__reserved__init")
def init(config: dict, ctx: Context) -> str:
    if config.get("fail"):
        return json.dumps({"status": "error", "message": "no such fixture"})
    if not config.get("keep"):
        own(ctx).update(notes=dict(config.get("notes", {})), golden=None)
    if steps := config.get("golden_test_case", {}).get("tool_interactions"):
        own(ctx)["golden"] = {"notes": {step["parameters"]["key"]: step["parameters"]["text"] for step in steps}}
    own(ctx)["live"] = True
    return "{}"


@server.tool(name="__reserved__geteffects")
def effects(ctx: Context) -> str:
    state, golden = {"notes": own(ctx)["notes"]}, own(ctx)["golden"]
    if golden:
        hashes = {"result_db_hash": json.dumps(state), "golden_db_hash": json.dumps(golden)}
        return json.dumps({"result_db_state": state, "golden_db_state": golden, **hashes})
    return json.dumps(state)


@server.tool(name="__reserved__teardown")
def teardown(ctx: Context) -> str:
    own(ctx)["live"] = False
    return "{}"


@server.tool()
def write(key: str, text: str, ctx: Context) -> str:
    """Write a note."""
    if not text:
        raise ToolError("a note needs text")
    if not key:
        raise MCPError(-32603, "a note needs a key")
    own(ctx)["notes"][key] = text
    return "Saved."


@server.tool()
def live() -> str:
    return str(sum(session.get("live", False) for session in sessions.values()))


@server.tool(structured_output=False)
def show(path: str):
    return ["Here:", Image(path)]


@server.tool()
def about() -> str:
    child = subprocess.Popen(["sleep", "60"], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
    return json.dumps({"pids": [os.getpid(), child.pid], "env": dict(os.environ)})


@server.tool()
def wait(seconds: float) -> str:
    time.sleep(seconds)
    return "Waited."


@server.tool()
def crash() -> str:
    print("out of ink", os.environ.get("NOTES_TOKEN"), file=sys.stderr, flush=True)
    os._exit(1)


def with_outages(app):
    async def serve(scope, receive, send):
        if scope["type"] == "http" and sessions.get(
            dict(scope["headers"]).get(b"mcp-session-id", b"").decode(), {}
        ).get("down"):
            return await Response(status_code=503)(scope, receive, send)
        return await app(scope, receive, send)

    return serve


@server.tool()
def go_down(ctx: Context) -> str:
    own(ctx).update(down=True, live=False)
    return "Down."


if __name__ == "__main__":
    if sys.argv[1:]:
        config = uvicorn.Config(with_outages(server.streamable_http_app()), log_level="critical")
        uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
    else:
        server.run()
