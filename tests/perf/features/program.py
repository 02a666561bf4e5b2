"""An agent program for each of the gateway's APIs, with tools over MCP. It needs only the standard library."""

import json
import os
import sys

from tests.support.plain_program import post


class Client:
    def __init__(self, base_url, key, mcp_url):
        self._base_url, self._key, self._mcp_url = base_url, key, mcp_url
        self.tools = self._mcp("tools/list")["tools"]

    def _mcp(self, method, **params):
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return post(self._mcp_url, request, Accept="application/json, text/event-stream")["result"]

    def call(self, name, arguments):
        return self._mcp("tools/call", name=name, arguments=arguments)["content"][0]["text"]

    def ask(self, path, **body):
        return post(f"{self._base_url}/{path}", body, Authorization=f"Bearer {self._key}")


def chat(client, system, prompt):
    tools = [
        {"type": "function", "function": {"name": t["name"], "parameters": t["inputSchema"]}} for t in client.tools
    ]
    messages = [{"role": "system", "content": system}, {"role": "user", "content": prompt}]
    while True:
        messages.append(
            reply := client.ask("chat/completions", messages=messages, tools=tools)["choices"][0]["message"]
        )
        if not reply.get("tool_calls"):
            return reply["content"]
        for call in reply["tool_calls"]:
            result = client.call(call["function"]["name"], json.loads(call["function"]["arguments"]))
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})


def responses(client, system, prompt):
    tools = [{"type": "function", "name": tool["name"], "parameters": tool["inputSchema"]} for tool in client.tools]
    items = [{"role": "user", "content": prompt}]
    while True:
        items += (output := client.ask("responses", instructions=system, input=items, tools=tools)["output"])
        if not (calls := [item for item in output if item["type"] == "function_call"]):
            return output[-1]["content"][0]["text"]
        for call in calls:
            result = client.call(call["name"], json.loads(call["arguments"]))
            items.append({"type": "function_call_output", "call_id": call["call_id"], "output": result})


def messages(client, system, prompt):
    tools = [{"name": tool["name"], "input_schema": tool["inputSchema"]} for tool in client.tools]
    turns = [{"role": "user", "content": prompt}]
    while True:
        blocks = client.ask("messages", system=system, messages=turns, tools=tools, max_tokens=1000)["content"]
        results = [
            {"type": "tool_result", "tool_use_id": block["id"], "content": client.call(block["name"], block["input"])}
            for block in blocks
            if block["type"] == "tool_use"
        ]
        if not results:
            return blocks[-1]["text"]
        turns += [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]


APIS = {"chat": chat, "responses": responses, "messages": messages}

if __name__ == "__main__":
    given = os.environ
    client = Client(given["OPENAI_BASE_URL"], given["OPENAI_API_KEY"], given["ROLLMILL_MCP_URL"])
    print(APIS[sys.argv[1]](client, given["ROLLMILL_SYSTEM"], given["ROLLMILL_PROMPT"]))
