"""The OpenAI Agents SDK inside the worker, with no process for each trial: `agent.strategy: ./in_worker.py`."""

import json

from agents import Agent, FunctionTool, OpenAIResponsesModel, RunConfig, Runner
from openai import AsyncOpenAI, DefaultAsyncHttpxClient


async def agent(trial) -> str:
    def tool(name, description, parameters):
        async def run(_, arguments):
            return (await trial.call({"name": name, "arguments": json.loads(arguments)}))["content"]

        return FunctionTool(name, description, json.loads(json.dumps(parameters)), run, strict_json_schema=False)

    # The gateway is plain HTTP on loopback, and loading certificates would cost more than the whole trial.
    http, gateway = DefaultAsyncHttpxClient(verify=False, trust_env=False), trial.gateway
    async with AsyncOpenAI(base_url=gateway.base_url, api_key=gateway.api_key, http_client=http) as client:
        model = OpenAIResponsesModel(gateway.model, client)
        own = Agent("agent", model=model, tools=[tool(**schema["function"]) for schema in trial.tools])
        result = await Runner.run(own, trial.messages, max_turns=1000, run_config=RunConfig(tracing_disabled=True))
    return result.final_output
