"""An agent on the OpenAI Agents SDK, as a program. It speaks the Responses API."""

import asyncio
import os

from agents import Agent, Runner
from agents.mcp import MCPServerStreamableHttp


async def main():
    # The default of 5 s is too short for a simulated user who waits for quota.
    server = MCPServerStreamableHttp({"url": os.environ["ROLLMILL_MCP_URL"]}, client_session_timeout_seconds=3600)
    async with server:
        agent = Agent("agent", instructions=os.environ["ROLLMILL_SYSTEM"], mcp_servers=[server], model="any")
        result = await Runner.run(agent, os.environ["ROLLMILL_PROMPT"], max_turns=1000)
    print(result.final_output)


asyncio.run(main())
