"""Compact the history: once it is long, or overflows, the model's own summary takes the place of what was said."""

import json

from rollmill import ContextOverflow

SUMMARISE = "Summarise this conversation for the agent that takes over: every fact, what is done, and what is left."


async def agent(trial, most_tokens: int = 8000) -> None:
    messages = list(trial.messages)
    while True:
        try:
            reply = await trial.model.chat(messages, tools=trial.tools)
        except ContextOverflow:
            if len(messages) <= len(trial.messages) + 1:
                raise  # there is nothing left to cut
            messages = await compacted(trial, messages)
            continue
        messages.append(reply)
        if calls := reply.get("tool_calls"):
            messages += [await trial.call(call) for call in calls]
        elif answer := await trial.respond(reply["content"]):
            messages.append(answer)
        else:
            return
        if (reply.usage.input or 0) > most_tokens:
            messages = await compacted(trial, messages)


async def compacted(trial, messages):
    since = json.dumps(messages[len(trial.messages) :])
    summary = await trial.model.chat([{"role": "user", "content": f"{since}\n\n{SUMMARISE}"}])
    return [*trial.messages, {"role": "user", "content": f"What has happened so far:\n{summary['content']}"}]
