"""A feed's options, its counts, and what it keeps of a group."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Annotated, Any

from msgspec import Meta, Struct
from pydantic import Field, NonNegativeInt, PositiveInt

from rollmill_workers.rows import Row
from rollmill_workers.settings import Settings

MAX_GROUP_SIZE = 100_000
Count = Annotated[int, Meta(ge=0, le=2**62)]


class Options(Settings):
    """`Feed` says what they mean."""

    group_size: int = Field(ge=1, le=MAX_GROUP_SIZE)
    max_staleness: NonNegativeInt | None
    batch_size: PositiveInt | None
    max_ready: PositiveInt | None
    drop_flat: bool
    patience: PositiveInt | None
    retries: NonNegativeInt
    allow_test_split: bool
    accept_changes: bool


class Position(Struct):
    """Where a feed is in its order of tasks."""

    order_id: str
    version: Count = 0
    next: Count = 0
    pending: list[Count] = []
    """Positions before `next` whose groups were neither delivered nor dropped."""
    next_group_id: Count = 0


class Finished(Struct, array_like=True):
    """A group whose trials have all been scored."""

    id: int
    """Also its first trial's `repeat`; the others follow."""
    position: int | None
    """None in a rollout."""
    oldest_version: int
    newest_version: int
    rows: list[Row]


@dataclass(eq=False)
class Request:
    """One call of `rollout`."""

    size: int
    groups: list[Finished | None]
    left: int
    context: Any = None
    failure: str | None = None


@dataclass
class Stats:
    """Counts since the feed was opened."""

    delivered: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    """Groups, by the reason that their rows have in the `dropped` column."""
    retried_trials: int = 0
    scored_trials: int = 0
    forked_trials: int = 0
    """Those whose history was rewritten, so that they have several sequences."""
    untrainable_turns: Counter[str] = field(default_factory=Counter)
    ready: int = 0
    """Groups that wait for the trainer now."""
    unacknowledged: int = 0
    live_trials: int = 0
    policy_version: int = 0

    @property
    def drop_rate(self) -> float:
        """Of the groups that have finished."""
        kept = self.delivered + self.ready + self.unacknowledged
        return self.dropped.total() / ((kept + self.dropped.total()) or 1)
