"""A live trial's record."""

from rollmill_workers.messages import JournalEntry
from rollmill_workers.trial.events import Event, pack
from rollmill_workers.trial.journal import Journal


class Record:
    __slots__ = ("_journal", "_trial_id", "concurrent", "events", "known", "restarts", "results", "saved", "sent")

    def __init__(self, trial_id: str, journal: Journal | None, restarts: int) -> None:
        self._trial_id, self._journal, self.restarts = trial_id, journal, restarts
        self.events: list[Event] = []
        self.results: list[str | None] = []
        """The text of each action's result."""
        self.known: dict[int, int] = {}
        """By digest, the messages that need not be spelled out again. For a reply, the position of its call."""
        self.sent: dict[int, int] = {}
        """How often each request, and each tool call of the agent's own, has been made."""
        self.concurrent = False
        self.saved = 0
        """How many events the journal has. A replay saves none, which leaves an earlier attempt's as they are."""

    def save(self, changed: int | None = None) -> None:
        """Journal the new events, and all from `changed` on."""
        positions = range(self.saved if changed is None else min(changed, self.saved), len(self.events))
        if self._journal and positions:
            self._journal.add([JournalEntry(self._trial_id, at, pack(self.events[at])) for at in positions])
        self.saved = len(self.events)
