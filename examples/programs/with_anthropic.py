"""An agent on the tool runner of Anthropic's SDK, as a program. It speaks Messages."""

import asyncio
import os

from anthropic import AsyncAnthropic
from anthropic.lib.tools.mcp import async_mcp_tool
from mcp import Client


async def main():
    async with Client(os.environ["ROLLMILL_MCP_URL"]) as server:
        runner = AsyncAnthropic().beta.messages.tool_runner(
            model="any",
            max_tokens=8000,
            system=os.environ["ROLLMILL_SYSTEM"],
            messages=[{"role": "user", "content": os.environ["ROLLMILL_PROMPT"]}],
            tools=[async_mcp_tool(tool, server.session) for tool in (await server.list_tools()).tools],
        )
        reply = await runner.until_done()
    print("".join(block.text for block in reply.content if block.type == "text"))


asyncio.run(main())
