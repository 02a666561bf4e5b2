"""Plays recorded conversations through upstream's own agent loop, MCP servers and test runner.

Run with a Python that has upstream installed: oracle.py DATA_CHECKOUT RECORDINGS RESULTS
Only the models, the proxy's HTTP hop, Typesense and the clock are replaced.
"""

import asyncio
import datetime
import hashlib
import importlib
import json
import logging
import sys
from functools import partial
from itertools import groupby
from pathlib import Path
from unittest.mock import MagicMock

import httpx
from fastmcp import Client
from thinkingbox.common.agent_session import AgentSession
from thinkingbox.common.agent_user_loop import run_agent_user_loop
from thinkingbox.common.aoai_session import AOAISession
from thinkingbox.common.chat_types import ToolDef
from thinkingbox.common.config_types import merge_init_config
from thinkingbox.common.hydrator import iter_cases_by_names
from thinkingbox.common.judge import Judge
from thinkingbox.common.testrunner import TestScript
from thinkingbox.tools.client.worker import convert_and_add_tools

PACKAGE = "tb_business_ops_servers_202606"
CLOCK_READERS = ("extend.tools.check_warranty_coverage", "promo.tools.get_promotion_details")


class ScenarioDate(datetime.datetime):
    @classmethod
    def now(cls, tz=None):
        return datetime.datetime(2025, 10, 1, 13, tzinfo=tz)


class ScriptedModel(AOAISession):
    """Gives its replies in order, then the last one again, and keeps the requests."""

    def __init__(self, replies):
        super().__init__(deployment="scripted", endpoint_url="http://127.0.0.1/never-opened")
        self.replies, self.requests = replies, []

    def get_client(self):
        return httpx.AsyncClient(transport=httpx.MockTransport(self.answer), trust_env=False)

    def answer(self, request):
        message = self.replies[min(len(self.requests), len(self.replies) - 1)]
        self.requests.append(request.content)
        return httpx.Response(200, json={"choices": [{"message": message}], "usage": {"total_tokens": 0}})

    def conversations(self):
        return [json.loads(request)["messages"] for request in self.requests]


class Proxy:
    session_id = "oracle"

    def __init__(self, name, client):
        self.name, self.client, self.init_result = name, client, {}

    async def call_tool(self, name, /, **arguments):
        return (await self.client.call_tool_mcp(name, arguments)).content[0].text

    async def list_tools(self):
        tools = {}
        convert_and_add_tools(tools, self.listed)
        return [
            ToolDef(name=name, description=tool["description"], input_schema=tool["inputSchema"])
            for name, tool in tools.items()
            if not name.startswith("__reserved__")
        ]

    async def get_effects(self):
        return {self.name: json.loads(await self.call_tool("__reserved__geteffects"))}


async def play(case, recording, server, proxy):
    server.sandbox_system = None  # Upstream starts a process for each trial.
    config = merge_init_config(case.scenario.world_state, case.init)[proxy.name]
    assert await proxy.call_tool("__reserved__init", config=config) == "{}"
    opening, *replies = recording["messages"]
    agent, user = ScriptedModel(replies), ScriptedModel([{**opening, "role": "assistant"}])
    judge = ScriptedModel([{"role": "assistant", "content": "Yes"}])
    session = partial(AgentSession.from_config, agent_model=agent)
    result = await run_agent_user_loop(case, session, proxy, user, store_test_context=True)
    assert not result.is_system_error, result.metadata
    verdict = await asyncio.to_thread(TestScript(case.test_code, Judge(judge)).evaluate_sync, result.test_context)
    assert not verdict.is_system_error, verdict.tb
    return {
        "task_id": case.uid,
        "trial": recording["trial"],
        "passed": verdict.result,
        "stop_reason": result.finish_reason,
        "hash": result.test_context.effects[proxy.name]["result_db_hash"],
        "observations": [
            hashlib.sha256(message["content"].encode()).hexdigest()
            for message in agent.conversation
            if message["role"] in ("tool", "user")
        ],
        "first_request": json.loads(agent.requests[0]) if recording["trial"] == 0 else None,
        "user": user.conversations(),
        "judge": judge.conversations(),
    }


async def main(checkout, recordings_path, results_path):
    logging.disable()
    sys.path.insert(0, str(checkout / "servers" / PACKAGE))
    importlib.import_module(f"{PACKAGE}.utils.sandbox_tools_system").TypesenseIndex = MagicMock()
    for reader in CLOCK_READERS:
        importlib.import_module(f"{PACKAGE}.toolslib.external_retail_toolset.{reader}").datetime = ScenarioDate
    recordings = {}
    for recording in map(json.loads, recordings_path.read_text().splitlines()):
        recordings.setdefault(recording["task_id"], []).append(recording)
    cases = iter_cases_by_names(sorted(recordings), checkout / "dataset", "think")
    with results_path.open("w") as results:
        for name, group in groupby(cases, lambda case: case.metadata["scenario"]):
            server = importlib.import_module(f"{PACKAGE}.mcp_{name}")
            async with Client(server.mcp) as client:
                proxy = Proxy(name, client)
                proxy.listed = await client.list_tools()
                for case in group:
                    for recording in recordings[case.uid]:
                        print(json.dumps(await play(case, recording, server, proxy)), file=results, flush=True)


if __name__ == "__main__":
    asyncio.run(main(*map(Path, sys.argv[1:])))
