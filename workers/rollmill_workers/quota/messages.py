"""What a worker and the coordinator tell each other about quota. Counts are since the worker's last report."""

from typing import Literal, get_args

from msgspec import Struct

Kind = Literal["rpm", "tpm", "input_tpm", "output_tpm", "max_in_flight"]
"""The fields of `Limits`."""
KINDS: tuple[Kind, ...] = get_args(Kind)

Unreported = Literal["no usage", "incredible usage", "broken off", "lost"]
"""Why a call's cost is unknown."""

ToolTurns = list[tuple[str, float, int]]
"""A paced tool's name, its calls a minute, and a number of calls."""

ENDPOINT = ""
"""The scope of a limit on a whole endpoint. Any other scope is a model's name."""

LEASE_S = 3.0
"""The least time for which a grant holds, from the report that it answers."""


class Ask(Struct, array_like=True, gc=False):
    """One worker's part in one limit. A unit is a call in flight, a call each period, or a token each second."""

    scope: str
    kind: Kind
    units: int = 0
    busy: int = 0
    """Units that cannot be given up yet."""
    used: float = 0
    want: int = 0
    call_units: int = 1
    """The units that a typical call takes."""
    owing: float = 0
    """Requests or tokens that it has not yet waited out, in case this report is its last."""
    owed: float = 0
    """Tokens not yet waited out on the units that it gave up."""
    ready_in_s: list[float] = []
    """When each request unit that it gave up may be used again."""


class Allowance(Struct, array_like=True, gc=False):
    scope: str
    kind: Kind
    units: int
    period_s: float = 1.0
    again_s: float = 0.0
    """How soon asking for more could help."""
    per_minute: float | None = None
    """The whole limit, where the sweep or the provider states it."""
    owed: float = 0
    ready_in_s: list[float] = []
    """As in `Ask`, for the units that the worker gains."""


class Traffic(Struct, array_like=True, gc=False):
    """One worker's calls to one model."""

    sent: int = 0
    refused: int = 0
    replies: int = 0
    failed: int = 0
    """Attempts that ended in neither a reply nor a refusal."""
    unreachable: int = 0
    abandoned: int = 0
    """Calls given up with no reply from this model since they began, and no older call in flight."""
    tokens: int = 0
    seconds: float = 0
    """The summed duration of replies and failures."""
    accepted: int = 0
    """Calls sent and not refused in the last second."""
    in_flight: int = 0
    waiting: int = 0
    advertised: dict[Kind, float] = {}
    """Limits from response headers."""
    error: str | None = None


class EndpointReport(Struct, array_like=True):
    models: dict[str, Traffic] = {}
    asks: list[Ask] = []
    lease_s: float = LEASE_S


class Funds(Struct, array_like=True, gc=False):
    """A worker's part in the budget, in USD."""

    held: float = 0
    """What it keeps, for calls in flight and about to start."""
    want: float = 0
    need: float = 0
    """The greatest cost of the next call that waits."""
    least: float = 0
    """The least with which that call could go."""
    costliest: float = 0
    """The highest such figure of any call so far."""


class QuotaReport(Struct, array_like=True):
    endpoints: dict[str, EndpointReport] = {}
    spent_usd: float | None = None
    """As replies reported it."""
    funds: Funds | None = None
    estimated: dict[Unreported, float] = {}
    """The reservations of calls whose cost stays unknown."""
    tools: ToolTurns = []


class Payment(Struct, array_like=True, gc=False):
    usd: float
    """On top of what the worker holds."""
    share_usd: float
    """How much it may reserve at once, so that other workers get their turn."""
    left_usd: float
    """What the whole run has not spent."""
    again_s: float


class QuotaGrant(Struct, array_like=True):
    endpoints: dict[str, list[Allowance]] = {}
    """Every limit now in force at each endpoint named."""
    payment: Payment | None = None
    tools: ToolTurns = []
