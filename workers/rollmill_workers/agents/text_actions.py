"""The `act` and `react` agents, for which the model writes each action as text."""

import json
import sys
from typing import Any

import msgspec

from rollmill_envs.protocol import Message
from rollmill_workers.trial.api import Trial

RESPOND = "respond"

_ACTION = """Action:
{"name": <the tool's name>, "arguments": <a JSON object>}

The action must be valid JSON, and nothing may follow it. To speak to the user, use
{"name": "respond", "arguments": {"content": <your words>}}. A tool's result comes back after "API output:".
"""
_ACT = f"\n# Format\nTake one action in each reply, in this form:\n\n{_ACTION}"
_REACT = f"\n# Format\nThink, then take one action, in this form:\n\nThought:\n<one line of reasoning>\n{_ACTION}"


async def act(trial: Trial) -> None:
    await _converse(trial, trial.formats.get("act") or _ACT)


async def react(trial: Trial) -> None:
    await _converse(trial, trial.formats.get("react") or _REACT)


async def _converse(trial: Trial, instructions: str) -> None:
    messages = _with_tools_as_text(trial, instructions)
    while True:
        reply = await trial.model.chat(messages)
        messages.append(reply)
        action = parse_action(reply["content"] or "")
        if action is None:  # the environment says what is wrong with it
            messages.append(await trial.call({"name": "action", "arguments": "[]"}, reply=reply))
        elif action[0] != RESPOND:
            messages.append(await trial.call({"name": action[0], "arguments": action[1]}, reply=reply))
        elif answer := await trial.respond(action[1]["content"], reply=reply):
            messages.append(answer)
        else:
            return


def _with_tools_as_text(trial: Trial, instructions: str) -> list[Message]:
    system = [message["content"] for message in trial.messages if message["role"] == "system"] or [""]
    # Interned, so that live trials hold one copy between them.
    system[-1] = sys.intern(f"{system[-1]}\n#Available tools\n{json.dumps(trial.tools)}{instructions}")
    opening = [message for message in trial.messages if message["role"] != "system"]
    return [*({"role": "system", "content": text} for text in system if text), *opening]


def parse_action(reply: str) -> tuple[str, dict[str, Any]] | None:
    """The action after the last `Action:`. Text that is not JSON is said to the user; other JSON gives None."""
    text = reply.rpartition("Action:")[2].strip()
    try:
        action = msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return RESPOND, {"content": text}
    match action:
        case {"name": "respond", "arguments": {"content": str()} as arguments}:
            return RESPOND, arguments
        case {"name": str(name), "arguments": dict(arguments)} if name != RESPOND:
            return name, arguments
    return None
