"""The `act` and `react` agents, for which the model writes each action as text."""

import json
import re
import sys
from contextlib import suppress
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

_ACTION_LABEL = re.compile(r"Action[*_]*+:[*_]*+")
_THOUGHT_LABEL = re.compile(r"(?m)^[^\w\n]*+Thought[*_]*+:")
_ANSWER_LABEL = re.compile(r"(?im)^[*_# ]*+(?:final )?answer[*_]*+:[*_]*+")
_OBJECT = re.compile(rf"(?:\A|{_ACTION_LABEL.pattern}|```\w*+)\s*+`?(?=\{{)")
_decode_start = json.JSONDecoder(strict=False).raw_decode

Parsed = tuple[str, dict[str, Any]] | None
"""A tool's name, or RESPOND, and the arguments. None for a malformed action."""


async def act(trial: Trial) -> None:
    await _converse(trial, "act", _ACT)


async def react(trial: Trial) -> None:
    await _converse(trial, "react", _REACT)


async def _converse(trial: Trial, name: str, instructions: str) -> None:
    benchmarks_own = trial.formats.get(name)
    messages = _with_tools_as_text(trial, benchmarks_own or instructions)
    parse = parse_as_tau_bench if benchmarks_own else parse_action
    while True:
        reply = await trial.model.chat(messages)
        messages.append(reply)
        action = parse(reply["content"] or "")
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


def parse_action(reply: str) -> Parsed:
    """The last action, fenced or not. Plain words are said to the user, but never a thought or a broken action."""
    starts = [found.end() for found in _OBJECT.finditer(reply)]
    labels = list(_ACTION_LABEL.finditer(reply))
    for start in reversed(starts):
        with suppress(ValueError, RecursionError):
            value, end = _decode_start(reply, start)
            if not (labels and labels[-1].start() >= end) and (action := _as_action(value)):
                return action
    if not labels and _THOUGHT_LABEL.search(reply) and not (labels := list(_ANSWER_LABEL.finditer(reply))):
        return None
    words = reply[labels[-1].end() if labels else 0 :].strip()
    if _THOUGHT_LABEL.search(words) or (starts and '"arguments"' in reply) or (labels and _OBJECT.match(words)):
        return None
    return RESPOND, {"content": words}


def parse_as_tau_bench(reply: str) -> Parsed:
    """All that follows the last `Action:` must be JSON. Other text, a code fence too, is said to the user."""
    text = reply.rpartition("Action:")[2].strip()
    try:
        action = msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return RESPOND, {"content": text}
    return _as_action(action)


def _as_action(value: Any) -> Parsed:
    match value:
        case {"name": "respond", "arguments": {"content": str()} as arguments}:
            return RESPOND, arguments
        case {"name": str(name), "arguments": dict(arguments)} if name != RESPOND:
            return name, arguments
    return None
