"""Plan first: one call without tools writes a plan, which then stays in the conversation."""

PLAN = "Before you act, write a short numbered plan. Do not carry it out yet."


async def agent(trial, plan: bool = True) -> None:
    messages = list(trial.messages)
    if plan:
        messages.append({"role": "user", "content": PLAN})
        messages.append(await trial.model.chat(messages))
        messages.append({"role": "user", "content": "Now carry it out."})
    while True:
        reply = await trial.model.chat(messages, tools=trial.tools)
        messages.append(reply)
        if calls := reply.get("tool_calls"):
            messages += [await trial.call(call) for call in calls]
        elif answer := await trial.respond(reply["content"]):
            messages.append(answer)
        else:
            return
