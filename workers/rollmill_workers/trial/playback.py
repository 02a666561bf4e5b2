"""Playing a stored trial's agent and user back, so that a new grader sees the state that they left."""

from collections.abc import Iterator

import msgspec

from rollmill_envs.protocol import Message
from rollmill_workers.messages import Script
from rollmill_workers.models.turn import ToolCall, Turn, Usage
from rollmill_workers.models.wire.codec import encode
from rollmill_workers.trial.journal import Diverged


class Playback:
    def __init__(self, script: Script) -> None:
        messages: list[Message] = msgspec.json.decode(script.messages)
        self._messages = [message for message in messages if message["role"] != "system"]
        agent = [_turn(message) for message in self._messages if message["role"] == "assistant"]
        match script.stop_reason:
            case "context_overflow":
                agent.append(Turn("", [], "overflow", Usage()))
            case "output_limit":
                agent[-1].finish = "length"
            case "refusal":
                agent[-1].finish = "refusal"
        self.agent = iter(agent)
        self.user = (Turn(text, [], "stop", Usage()) for text in msgspec.json.decode(script.user_turns or "[]"))

    def difference(self, replayed: list[Message]) -> str | None:
        """The first way in which a replay is not the stored trial."""
        replayed = msgspec.json.decode(encode([message for message in replayed if message["role"] != "system"]))
        for position, (stored, now) in enumerate(zip(self._messages, replayed, strict=False)):
            if stored != now:
                was, is_now = (repr(message.get("content"))[:200] for message in (stored, now))
                return f"message {position} ({stored['role']}) was {was} and is now {is_now}"
        if len(replayed) != len(self._messages):
            return f"the stored trial has {len(self._messages)} messages, and its replay {len(replayed)}"
        return None


def next_turn(turns: Iterator[Turn]) -> Turn:
    turn = next(turns, None)
    if turn is None:
        raise Diverged
    return turn


def _turn(message: Message) -> Turn:
    calls = [ToolCall(call["id"], **call["function"]) for call in message.get("tool_calls", ())]
    return Turn(message["content"] or "", calls, "stop", Usage(), reasoning=message.get("reasoning"))
