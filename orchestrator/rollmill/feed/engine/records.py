"""A feed's options, its checkpoint, and what it keeps of a group."""

from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta, Struct
from pydantic import Field, NonNegativeInt, PositiveInt

from rollmill.feed.errors import FeedError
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
    """A checkpoint. Format 1 has only the first five fields."""

    order_id: str
    version: Count = 0
    next: Count = 0
    pending: list[Count] = []
    """Positions before `next` whose groups were neither delivered nor dropped."""
    next_group_id: Count = 0
    pending_tasks: list[Annotated[list[str], Meta(min_length=3, max_length=3)]] | None = None
    """The suite, arm and task of each of `pending`."""
    drawn: dict[str, Count] = {}
    """How far each cycle of tasks has come."""
    credit: dict[str, float] = {}
    """By how many visits each suite is behind its share."""
    offered: list[str] = []
    """The suites of the latest tasks of a sampler that is told no suite."""
    mix: dict[str, float] = {}
    """What `set_mix` was given."""
    model: str | None = None
    base_url: list[str] = []
    sampler: str | None = None
    """Its class's name."""
    sampler_state: Any = None
    observed: list[Count] = []
    """Those of `pending` whose groups the sampler's state includes."""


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
    failure: FeedError | None = None
