"""An agent program on the standard library alone, which starts quickly."""

import json
import os
import socket
from urllib.parse import urlsplit


def post(url, body, **headers):
    address, data = urlsplit(url), json.dumps(body).encode()
    headers |= {"Host": address.netloc, "Content-Length": len(data), "Content-Type": "application/json"}
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(f"POST {address.path} HTTP/1.0\r\n{head}\r\n".encode() + data)
        return json.loads(connection.makefile("rb").read().partition(b"\r\n\r\n")[2])


def chat(messages):
    url, key = os.environ["OPENAI_BASE_URL"] + "/chat/completions", os.environ["OPENAI_API_KEY"]
    return post(url, {"messages": messages}, Authorization=f"Bearer {key}")["choices"][0]["message"]


def tool(name, arguments):
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name, "arguments": arguments}}
    reply = post(os.environ["ROLLMILL_MCP_URL"], request, Accept="application/json, text/event-stream")
    return reply["result"]["content"][0].get("text", "(an image)")


def main(side_calls=False):
    messages = [{"role": role, "content": os.environ[f"ROLLMILL_{name}"]} for role, name in ROLES.items()]
    while True:
        messages.append(reply := chat(messages))
        if not reply.get("tool_calls"):
            return print(reply["content"])
        for call in reply["tool_calls"]:
            result = tool(call["function"]["name"], json.loads(call["function"]["arguments"]))
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
        if side_calls:
            chat([{"role": "user", "content": f"Give a title to {len(messages)} messages."}])


ROLES = {"system": "SYSTEM", "user": "PROMPT"}

if __name__ == "__main__":
    main()
