"""An agent on LangChain and LangGraph, as a program. It speaks Chat Completions."""

import asyncio
import os

from langchain.agents import create_agent
from langchain_mcp_adapters.client import MultiServerMCPClient


async def main():
    client = MultiServerMCPClient({"trial": {"transport": "streamable_http", "url": os.environ["ROLLMILL_MCP_URL"]}})
    agent = create_agent("openai:any", await client.get_tools(), system_prompt=os.environ["ROLLMILL_SYSTEM"])
    result = await agent.ainvoke({"messages": [("user", os.environ["ROLLMILL_PROMPT"])]}, {"recursion_limit": 1000})
    print(result["messages"][-1].text)


asyncio.run(main())
