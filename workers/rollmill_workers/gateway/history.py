"""Recognising the model's replies in what a program sends back, and in the tools that it calls."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from rollmill_envs.protocol import Message
from rollmill_workers.models.turn import ToolCall, Turn, assistant_message
from rollmill_workers.models.wire.codec import parse_arguments
from rollmill_workers.trial.events import digest_of


class History:
    def __init__(self) -> None:
        self._replies: dict[int, list[Turn]] = {}
        self._open_calls: list[tuple[int, ToolCall]] = []
        """Calls that the model has made and the program has not, with their reply's position in the record."""

    def add(self, position: int, turn: Turn) -> None:
        self._replies.setdefault(_reply_key(assistant_message(turn)), []).append(turn)
        self._open_calls += [(position, call) for call in turn.calls]

    def restored(self, messages: Iterable[Message]) -> list[Message]:
        """With each reply as the model wrote it. Frameworks drop reasoning and write arguments anew, which a provider
        may refuse, and which would split a trainer's sequence."""
        seen: Counter[int] = Counter()
        result = []
        for message in messages:
            if message["role"] == "assistant" and (turns := self._replies.get(key := _reply_key(message))):
                message = assistant_message(turns[min(seen[key], len(turns) - 1)])
                seen[key] += 1
            result.append(message)
        return result

    def take_call(self, name: str, text: str) -> tuple[int, ToolCall] | None:
        """The model's call behind a program's. A framework may prefix a tool's name, and fill in arguments."""
        arguments = parse_arguments(text)
        named = [pair for pair in self._open_calls if _same_tool(pair[1].name, name)]
        exact = [pair for pair in named if parse_arguments(pair[1].arguments) == arguments]
        if arguments == {} and not exact:  # Messages has no way to show broken arguments
            exact = [pair for pair in named if parse_arguments(pair[1].arguments) is None]
        if not (found := exact or [pair for pair in named if _is_within(pair[1].arguments, arguments or {})]):
            return None
        position, call = taken = max(found, key=lambda pair: pair[0])  # the first call of the latest reply
        self._open_calls.remove(taken)
        return position, ToolCall(call.id, name, call.arguments if exact and arguments is not None else text)


def _reply_key(message: Message) -> int:
    calls: Sequence[Message] = message.get("tool_calls") or ()
    made = [(c["id"], c["function"]["name"], parse_arguments(c["function"]["arguments"]) or {}) for c in calls]
    return digest_of([(message["content"] or "").strip(), made])


def _same_tool(written: str, name: str) -> bool:
    return written == name or (written.endswith(name) and written[-len(name) - 1] in "_-.")


def _is_within(written: str, arguments: dict[str, Any]) -> bool:
    given = parse_arguments(written)
    return given is not None and all(arguments.get(name) == value for name, value in given.items())
