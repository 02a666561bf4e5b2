"""Replaying what format 1 stored. It has no record: only replies in order, in its journal or in a row's transcript.

Its agents were the built-in ones, so a reply is found by position, and checked against what the model had been shown.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from zlib import crc32

import msgspec

from rollmill_envs.grading.judge import QUESTION_LABEL, asking
from rollmill_envs.protocol import Message
from rollmill_workers.messages import Stored
from rollmill_workers.models.turn import ToolCall, Turn, Usage
from rollmill_workers.models.wire.codec import encode
from rollmill_workers.trial.events import AGENT, JUDGE, USER, Action, End, ModelCall, Opening
from rollmill_workers.trial.replay import Replay, contrast


class _Entry(msgspec.Struct, array_like=True, gc=False):
    role: str
    seen: int | None
    """A checksum of the agent's messages since its last reply, or of all of a helper's."""
    turn: Turn
    restarts: int = 0


_decode = msgspec.msgpack.Decoder(_Entry).decode
_decode_parts = msgspec.msgpack.Decoder(list[object]).decode


def is_format_1(stored: Stored) -> bool:
    """An event starts with a number, and an entry of format 1 with its role."""
    return not stored.entries or isinstance(_decode_parts(stored.entries[0])[0], str)


class Format1Replay(Replay):
    def __init__(self, stored: Stored) -> None:
        super().__init__(stored)
        self._messages = [m for m in msgspec.json.decode(stored.messages or "[]") if m["role"] != "system"]
        self._entries: defaultdict[str, deque[_Entry]] = defaultdict(deque)
        self._shown = 0
        self._conversation: Sequence[Message] = ()
        self.stop_reason, self.restarts = stored.stop_reason, stored.restarts
        self.paid = bool(stored.entries) or any(message["role"] == "assistant" for message in self._messages)
        self.grading_failed = self.ended and stored.verdict is None
        for entry in map(_decode, stored.entries):
            self._add(entry)

    def _add(self, entry: _Entry) -> None:
        self._entries[entry.role].append(entry)
        self.restarts = max(self.restarts, entry.restarts)

    async def reply(
        self, role: str, key: int, messages: Sequence[Message], system: Sequence[str] = ()
    ) -> ModelCall | None:
        since = self._shown
        if role == AGENT:
            self._read_transcript(len(messages))
            messages, self._shown = messages[self._shown :], len(messages) + 1
        elif role == USER:
            self._read_user_turns()
        entries = self._entries[role]
        if self.live:
            return None
        if not entries:
            if self.ended and role != JUDGE:
                self._differ("the replay", "it goes on after the stored trial's end")
            else:
                self._exhausted()
            return None
        entry = entries.popleft()
        if entry.seen not in (None, _checksum(messages)) and not (role == JUDGE and self._was_asked(entry, messages)):
            if role == JUDGE:
                self._exhausted()
            else:
                before = self._messages[since : since + len(messages)] if role == AGENT and self._messages else None
                detail = contrast(before, messages)
                self._differ(f"what the {role}'s model is shown", detail, messages)
            return None
        self.replayed_s += entry.turn.latency_s + entry.turn.queued_s
        return ModelCall(role, key, entry.turn)

    def _was_asked(self, entry: _Entry, messages: Sequence[Message]) -> bool:
        """Format 1 put a question to the judge with the conversation as it is stored, and no system messages."""
        question = str(messages[-1].get("content")).partition(QUESTION_LABEL)[2]
        return entry.seen == _checksum([asking(question, self._conversation)])

    async def confirm(self, event: Opening | Action | End, shown: Sequence[Message]) -> None:
        if self.live or type(event) is not End:
            return
        self._conversation = shown
        if self._entries[AGENT] or self._entries[USER]:
            self._differ("the episode's end", "it comes earlier than it did")
        elif self.ended and self._messages and msgspec.json.decode(encode(shown)) != self._messages:
            self._differ("the conversation's end", contrast(self._messages, shown), shown)

    def _read_transcript(self, opening: int) -> None:
        """At the agent's first request, which shows how many messages are the opening."""
        if not (self._shown or self.stored.entries):
            for entry in _agent_entries(self._messages, opening, self.stored.stop_reason):
                self._add(entry)

    def _read_user_turns(self) -> None:
        if USER not in self._entries and not self.stored.entries:
            for text in msgspec.json.decode(self.stored.user_turns or "[]"):
                self._add(_Entry(USER, None, Turn(text, [], "stop", Usage())))


def _agent_entries(messages: list[Message], opening: int, stop_reason: str | None) -> Iterator[_Entry]:
    replies = [at for at in range(opening, len(messages)) if messages[at]["role"] == "assistant"]
    since = 0
    for at in replies:
        message = messages[at]
        calls = [ToolCall(call["id"], **call["function"]) for call in message.get("tool_calls", ())]
        turn = Turn(message["content"] or "", calls, "stop", Usage(), reasoning=message.get("reasoning"))
        if at == replies[-1] and stop_reason in ("output_limit", "refusal"):
            turn.finish = "length" if stop_reason == "output_limit" else "refusal"
        yield _Entry(AGENT, _checksum(messages[since:at]), turn)
        since = at + 1
    if stop_reason == "context_overflow":
        yield _Entry(AGENT, _checksum(messages[since:]), Turn("", [], "overflow", Usage()))


def _checksum(messages: Iterable[Message]) -> int:
    seen = 0
    for message in messages:
        seen = crc32(str(message.get("content")).encode(errors="replace"), seen)
    return seen
