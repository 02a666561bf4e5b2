"""The loop that the manual starts from, as a user's file."""


async def agent(trial, plan: bool = False) -> None:
    messages = list(trial.messages)
    while True:
        reply = await trial.model.chat(messages, tools=trial.tools)
        messages.append(reply)
        if calls := reply.get("tool_calls"):
            messages += [await trial.call(call) for call in calls]
        elif answer := await trial.respond(reply["content"]):
            messages.append(answer)
        else:
            return
