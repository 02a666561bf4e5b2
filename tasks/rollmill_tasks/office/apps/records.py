"""What every app's records have in common."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, WithJsonSchema

from rollmill_envs.errors import ToolError
from rollmill_envs.state.snapshot import Snapshot

Row = dict[str, Any]
"""A record as it is stored and served."""

SESSION = "session"
"""A table whose row `current` holds the time. The clock stands still, so the order of actions leaves no trace."""
UNDONE = "undone"
"""A row of that table: the ids of records that were written and ended as they began, which a report may still name."""

ASSISTANT = "assistant@fernwick.example"


class ApiError(ToolError):
    """A 4xx reply."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(json.dumps({"error": {"status": status, "message": message}}))


def _plain_number(value: Any) -> Any:
    return value.replace(",", "").strip().removeprefix("$") if isinstance(value, str) else value


def _naive_utc(moment: datetime) -> datetime:
    if not 1900 < moment.year < 3000:
        raise ValueError("the year is out of range")
    return moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment


Text = Annotated[str, StringConstraints(min_length=1, max_length=20_000)]
Email = Annotated[str, StringConstraints(to_lower=True, max_length=254, pattern=r"^[^@\s,<>]+@[^@\s,<>]+\.[^@\s,<>]+$")]
Staff = Annotated[Email, Field(description="A colleague's email address.")]
Money = Annotated[
    float, Field(ge=0, le=1e12), BeforeValidator(_plain_number), AfterValidator(lambda amount: round(amount, 2))
]
Count = Annotated[int, Field(ge=0, le=10**9), BeforeValidator(_plain_number)]
Time = Annotated[
    datetime, AfterValidator(_naive_utc), WithJsonSchema({"type": "string", "description": "UTC, as 2031-03-04T09:30"})
]


class Record(BaseModel):
    """One kind of record. A subclass is a whole REST resource: `rest.Resource` derives its endpoints."""

    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True, allow_inf_nan=False, defer_build=True)

    table: ClassVar[str]
    """The app and the collection, as in `crm/deals`. Also the URL's path."""
    prefix: ClassVar[str]
    """What its ids start with."""
    verbs: ClassVar[str] = "list get create update"
    filters: ClassVar[str] = ""
    """Fields that a list can be filtered by."""
    dated: ClassVar[str | None] = None
    """The field that a list is sorted by, and that `since` and `until` apply to."""
    readonly: ClassVar[str] = ""
    """Fields that only the server sets."""
    unlisted: ClassVar[str] = ""
    """Long fields that a list leaves out."""
    transitions: ClassVar[Mapping[str, tuple[tuple[str, ...], str]]] = {}
    """Further verbs, each with the statuses that it applies to and the status that it sets."""

    id: str = ""

    @classmethod
    def stamp(cls, now: str) -> Mapping[str, Any]:
        """The values that the server gives a new record."""
        return {}

    def vet(self, db: Snapshot) -> None:
        """Raise an ApiError if storing this record would break one of the app's own rules."""

    def row(self) -> Row:
        return self.model_dump(mode="json")


def rows(db: Snapshot, kind: type[Record]) -> list[Row]:
    """A table's rows, for reading only."""
    return [row for _, row in db[kind.table].shared_items()]
