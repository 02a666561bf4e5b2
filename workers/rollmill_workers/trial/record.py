"""A live trial's record."""

import orjson

from rollmill_envs.content import Parts
from rollmill_envs.protocol import Observation
from rollmill_workers.messages import JournalEntry
from rollmill_workers.rows import UserCall
from rollmill_workers.trial.events import NONE, End, Event, ModelCall, Opening, pack
from rollmill_workers.trial.journal import Journal


class Record:
    __slots__ = (
        "_journal",
        "_sent",
        "_trial_id",
        "concurrent",
        "events",
        "known",
        "restarts",
        "results",
        "saved",
        "user_calls",
    )

    def __init__(self, trial_id: str, journal: Journal | None, restarts: int) -> None:
        self._trial_id, self._journal, self.restarts = trial_id, journal, restarts
        self.events: list[Event] = []
        self.results: list[str | Parts | bytes | None] = []
        """The content of each action's result. Bytes are a text in JSON."""
        self.user_calls: list[UserCall] | None = None
        """With their results. Until the row is made, `message` counts the actions that were complete."""
        self.known: dict[int, int] = {}
        """By digest, the messages that need not be spelled out again. For a reply, the position of its call."""
        self._sent = b""
        """The digest of each request so far, in a tenth of the memory of a dict."""
        self.concurrent = False
        self.saved = 0
        """How many events the journal has. A replay saves none, which leaves an earlier attempt's as they are."""

    def count_request(self, digest: int) -> int:
        """Note a request, and say how often it had been made before."""
        packed = digest.to_bytes(8)
        before = self._sent.count(packed)
        self._sent += packed
        return before

    def note_user_call(self, name: str, arguments: str, text: str, result: Observation) -> None:
        opened = any(type(event) is Opening for event in self.events)
        self.user_calls = self.user_calls or []
        done = len(self.results) if opened else NONE
        self.user_calls.append(UserCall(done, name, arguments, text, bool(result.error), result.exception))

    def contents(self) -> list[str | Parts | None]:
        return [orjson.loads(result) if isinstance(result, bytes) else result for result in self.results]

    def keep_encoded(self, text: object, encoded: bytes) -> None:
        """Hold a recent result as the bytes that a chat holds anyway."""
        for at in reversed(range(len(self.results))):
            if self.results[at] is text:
                self.results[at] = encoded
                return

    def reply_saying(self, words: str) -> int:
        """The position of the latest of the agent's replies that is just these words."""
        events = self.events
        for position in range(len(events) - 1, -1, -1):
            call = events[position]
            turn = call.turn if type(call) is ModelCall and call.request else None
            if turn and turn.text == words and not turn.calls and turn.finish != "overflow":
                return position
        return NONE

    def set_grading_failed(self, failed: bool) -> None:
        for position, event in enumerate(self.events):
            if type(event) is End and self.saved:
                event.grading_failed = failed
                self.save(position)

    def save(self, changed: int | None = None) -> None:
        """Journal the new events, and all from `changed` on."""
        positions = range(self.saved if changed is None else min(changed, self.saved), len(self.events))
        if self._journal and positions:
            self._journal.add([JournalEntry(self._trial_id, at, pack(self.events[at])) for at in positions])
        self.saved = len(self.events)
