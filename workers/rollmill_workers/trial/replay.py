"""Playing a stored trial until something differs. Resume, regrade, reuse and the check of a change all do this."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from rollmill_envs.protocol import Message
from rollmill_envs.secret_filter import hide_in_error
from rollmill_workers.messages import Stored
from rollmill_workers.prefix import shared_length
from rollmill_workers.trial.events import (
    Action,
    End,
    Event,
    Files,
    ModelCall,
    Opening,
    digest_of,
)
from rollmill_workers.trial.record import Record
from rollmill_workers.trial.setup import Setup

_SHOWN_CHARS = 200


class Diverged(BaseException):
    """A replay left its record. Not an Exception, so that neither a suite nor an agent takes it for its own."""

    got = ""
    """A digest of what came instead, by which two replays are compared."""


class Outwaited(Diverged):
    """A reused trial's agent now waits for a call that it abandoned. Finding that out has used up some of its time."""

    def __init__(self, before: Stored) -> None:
        self.before = before
        """The record up to that call, on which the trial begins again."""


class Checked(BaseException):
    """A check has come to the end of what the record can show."""


class Replay(ABC):
    stop_reason: str | None
    """Set if the stored episode came to its end."""
    restarts: int
    paid: bool
    """The record holds a model's reply."""
    grading_failed = False

    def __init__(self, stored: Stored) -> None:
        self.stored, self.mode = stored, stored.mode
        self.live = False
        self.replayed_s = 0.0
        """How much longer the replayed calls took when they were made."""
        self.busy = 0
        """Steps under way that will bring the next event."""

    @property
    def ended(self) -> bool:
        return self.stop_reason is not None

    def start(self, setup: Setup, record: Record, abort: Callable[[BaseException], None]) -> None:
        self._setup, self._record, self._abort = setup, record, abort

    def script(self) -> tuple[list[Action], End] | None:
        """What the agent did, where the episode can be played without it."""
        return None

    @abstractmethod
    async def reply(
        self, role: str, key: int, messages: Sequence[Message], system: Sequence[str] = ()
    ) -> ModelCall | None:
        """The stored answer to a request, once its turn has come. None: call the model."""

    def abandon(self, call: ModelCall, at_end: bool) -> bool:
        """Take a call that got no reply, to put it on record when its turn comes. False: it is new."""
        return False

    async def before(self, action: Action) -> None:  # noqa: B027
        """Wait until the action may run."""

    @abstractmethod
    async def confirm(self, event: Opening | Action | End, shown: Sequence[Message]) -> Event | None:
        """Wait for the event's turn and return the stored one, or None if it is new. `shown`: what it produced."""

    def standing_for(self, action: Action) -> Action | None:
        """For an action that ran commands, the stored one, if its result may stand for the new result."""
        return None

    def final_files(self, origin: str) -> Files | None:
        """What the stored episode left in its sandbox, if that is what must be graded."""
        return None

    def advanced(self) -> None:  # noqa: B027
        """An event has joined the record."""

    def close(self) -> None:  # noqa: B027
        pass

    def _differ(self, subject: str, detail: str, got: Any = None) -> None:
        if self.mode != "reuse":
            error = Diverged(f"{subject}: {detail}")
            error.got = f"{digest_of(got):x}"
            self._stop(error)
        self._go_live()

    def _exhausted(self) -> None:
        if self.mode.startswith("check"):
            self._stop(Checked())
        self._go_live()

    def _go_live(self) -> None:
        self.live = True

    def _stop(self, error: BaseException) -> None:
        self._abort(error)
        raise error


def contrast(before: Sequence[Message] | None, now: Sequence[Message]) -> str:
    """Two versions of some messages, from a little before where they part."""
    old, new = (
        hide_in_error("\n".join(str(message.get("content")) for message in side)) for side in (before or (), now)
    )
    start = max(0, shared_length(old, new) - _SHOWN_CHARS // 4)
    old, new = (f"{'...' * bool(start)}{text[start : start + _SHOWN_CHARS]!r}" for text in (old, new))
    return f"it was {'something else' if before is None else old} and is now {new}"
