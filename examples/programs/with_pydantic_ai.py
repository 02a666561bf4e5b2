"""An agent on pydantic-ai, as a program. With `anthropic:any` it would speak Messages."""

import os

from pydantic_ai import Agent, UsageLimits
from pydantic_ai.mcp import MCPToolset

agent = Agent(
    "openai-responses:any",
    instructions=os.environ["ROLLMILL_SYSTEM"],
    toolsets=[MCPToolset(os.environ["ROLLMILL_MCP_URL"])],
)
print(agent.run_sync(os.environ["ROLLMILL_PROMPT"], usage_limits=UsageLimits(request_limit=None)).output)
