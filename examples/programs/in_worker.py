"""The OpenAI Agents SDK inside the worker, with no process for each trial: `agent.strategy: ./in_worker.py`."""

import json

from agents import Agent, FunctionTool, OpenAIResponsesModel, RunConfig, Runner
from openai import AsyncOpenAI

CLIENT = AsyncOpenAI(api_key="set for each trial")  # one pool of connections for all trials


async def agent(trial) -> str:
    def tool(name, description, parameters):
        async def run(_, arguments):
            return (await trial.call({"name": name, "arguments": json.loads(arguments)}))["content"]

        return FunctionTool(name, description, json.loads(json.dumps(parameters)), run, strict_json_schema=False)

    client = CLIENT.with_options(base_url=trial.gateway.base_url, api_key=trial.gateway.api_key)
    model = OpenAIResponsesModel(trial.gateway.model, client)
    own = Agent("agent", model=model, tools=[tool(**schema["function"]) for schema in trial.tools])
    result = await Runner.run(own, trial.messages, max_turns=1000, run_config=RunConfig(tracing_disabled=True))
    return result.final_output
