"""The default agent: the model's own tool calls, in a loop. `Setup.only_appends` relies on how it uses `messages`."""

from rollmill_workers.trial.api import Trial


async def agent(trial: Trial) -> None:
    messages = trial.messages
    while True:
        reply = await trial.model.chat(messages, tools=trial.tools)
        messages.append(reply)
        if calls := reply.get("tool_calls"):
            for call in calls:
                messages.append(await trial.call(call))
        elif answer := await trial.respond(reply["content"]):
            messages.append(answer)
        else:
            return
