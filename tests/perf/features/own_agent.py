"""Agent functions, as a user would write them."""

import asyncio

from tests.perf.features import program


async def concurrent(trial):
    """Three drafts at once in each turn, and a side call beside them."""
    messages = list(trial.messages)
    while True:
        drafts = [trial.model.chat(messages, tools=trial.tools) for _ in range(3)]
        *drafts, _ = await asyncio.gather(*drafts, trial.model.chat([*messages, {"role": "user", "content": "Well?"}]))
        reply = trial.rng.choice(drafts)
        if not reply.get("tool_calls"):
            return reply["content"]
        messages += [reply, *await asyncio.gather(*map(trial.call, reply["tool_calls"]))]


async def rewriting(trial):
    """Each turn cuts an older result short, and changes a memo near the start."""
    system, *messages = trial.messages
    while True:
        memo = {"role": "user", "content": f"Memo: {len(messages)} messages so far."}
        reply = await trial.model.chat([system, memo, *messages], tools=trial.tools)
        if not reply.get("tool_calls"):
            return reply["content"]
        if messages[-1]["role"] == "tool":
            messages[-1]["content"] = messages[-1]["content"][:30]
        messages += [reply, *[await trial.call(call) for call in reply["tool_calls"]]]


async def through_gateway(trial):
    gateway, (system, prompt) = trial.gateway, (message["content"] for message in trial.messages)
    client = await asyncio.to_thread(program.Client, gateway.base_url, gateway.api_key, gateway.mcp_url)
    return await asyncio.to_thread(program.chat, client, system, prompt)
