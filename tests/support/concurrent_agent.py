"""An agent that calls two models at once, runs tools meanwhile, and rewrites its history."""

import asyncio


async def agent(trial):
    messages = list(trial.messages)
    while True:
        advising = asyncio.ensure_future(trial.models["critic"].chat([*messages, {"role": "user", "content": "Well?"}]))
        reply = await trial.model.chat(messages, tools=trial.tools)
        if not (calls := reply.get("tool_calls")):
            await advising
            return reply["content"]
        results, advice = await asyncio.gather(asyncio.gather(*map(trial.call, calls)), advising)
        for message in messages:
            if message["role"] == "tool":
                message["content"] = "(cut)"
        messages += [reply, *results, {"role": "user", "content": f"{advice} {trial.rng.random()}"}]
