"""What a coordinator and a worker say to each other. One exchange carries everything, in batches."""

from typing import Any, Literal

from msgspec import Struct

from rollmill_envs.secret_filter import hide_in_error
from rollmill_workers.frames import Packed
from rollmill_workers.job import Cell
from rollmill_workers.quota.messages import QuotaGrant, QuotaReport
from rollmill_workers.rows import ErrorRow, Row

Script = Literal["solution", "idle"]
ReplayMode = Literal["resume", "reuse", "regrade", "fork", "check", "check grading"]
"""A check calls no model and gives no row. `check grading` also leaves the agent out, as `regrade` does."""


class Stored(Struct, array_like=True, gc=False):
    """What there is of an earlier play of a trial, and what it is replayed for."""

    mode: ReplayMode
    entries: list[bytes]
    """The record's events. Format 1 has its replies here, or only the next three fields."""
    messages: str | None = None
    user_turns: str | None = None
    stop_reason: str | None = None
    verdict: tuple[float, bool] | None = None
    restarts: int = 0
    paced: bool = False
    """The agent's time limits may have changed, so each reply takes nearly as long as it did."""
    metrics: dict[str, float] | None = None
    changed: bool = False
    """A check suspects a change, so a command's stored output does not stand for its new one."""


class Policy(Struct):
    """The agent that a feed's trainer wants sampled."""

    version: int = 0
    model: str | None = None
    """Replaces the agent's name at its endpoint."""
    replicas: tuple[str, ...] = ()
    """Replace its endpoint's URLs."""
    paused: bool = False


class Lease(Struct, array_like=True, gc=False):
    """One trial to run."""

    trial_id: str
    cell: int
    """A position in `Job.cells`."""
    task_id: str
    task_hash: str
    repeat: int
    seed: int
    stored: Stored | None = None
    restarts: int = 0
    """Fresh draws that no record counts."""
    script: Script | None = None
    """Set for a play that only checks the task. It calls no model, and is not recorded."""

    def columns(self, cell: Cell) -> dict[str, Any]:
        """Those that say which trial a row is of."""
        return {
            "trial_id": self.trial_id,
            "suite": cell.suite,
            "task_id": self.task_id,
            "arm": cell.arm,
            "factors": cell.factors,
            "repeat": self.repeat,
            "simulated": cell.simulated,
            "task_hash": self.task_hash,
        }

    def scored(self, cell: Cell, score: "Score") -> Row:
        """Stands for a packed row, with only its identity, its verdict and the cost of all roles."""
        return Row(
            **self.columns(cell),
            reward=score.reward,
            passed=score.passed,
            cost_usd=score.total_cost_usd,
            stop_reason=None,
        )

    def failed(self, cell: Cell, kind: str, error: str) -> ErrorRow:
        """The error row of an attempt that could not give its own."""
        return ErrorRow(**self.columns(cell), kind=kind, error=hide_in_error(error))


class JournalEntry(Struct, array_like=True, gc=False):
    """An event of a trial's record. It replaces any that the trial has at this position or later."""

    trial_id: str
    position: int
    entry: bytes


IMAGE = -1
"""In place of a position, for an entry that is an image's name and its bytes."""


class Orders(Struct):
    leases: list[Lease] = []
    quota: QuotaGrant | None = None
    spares: list[Lease] = []
    """Until the next report, each may take the slot of a scored trial that called the same models."""
    policy: Policy | None = None
    cancel: list[str] = []
    hurry: bool = False
    """Answer at once: more leases are waiting."""
    gather_s: float = 0.1
    """How long a result may wait for others to travel with."""
    stop: bool = False
    """Drop the live trials, and hand in what they had."""
    pack_rows: bool = False
    """Rows are stored as they are, so the coordinator needs only their scores. A script's row still comes whole."""
    staging: str | None = None
    """A folder of the run that the worker reaches. Large frames of rows are written there instead of being sent."""


class Score(Struct, array_like=True, gc=False):
    """What the coordinator learns of a packed row."""

    reward: float
    passed: bool
    total_cost_usd: float | None


class Waiting(Struct, array_like=True, gc=False):
    trial_id: str
    seconds: float
    reason: str


class Load(Struct, array_like=True, gc=False):
    capacity: int
    """The most live trials that the worker should have."""
    shortage: str | None = None
    busy: float = 0.0
    loop_lag_s: float = 0.0
    oldest: list[Waiting] = []


class Report(Struct):
    quota: QuotaReport
    rows: list[Row] = []
    errors: list[ErrorRow] = []
    packed_rows: list[Packed] = []
    scores: list[Score] = []
    """One for each packed row, in order."""
    started: list[str] = []
    """The spare leases that were used. The others are void."""
    entries: Packed | None = None
    """The journal entries of unfinished trials."""
    stop_reason: str | None = None
    """Why no trial can succeed until someone steps in."""
    load: Load | None = None
    """Sent at most a few times a second."""
    log: list[str] = []
    images: list[JournalEntry] = []
    """Those that this worker had not sent before. They are stored before anything that names them."""
    tearing_down: bool = False
    """It has stopped, but is still closing trials' resources. Another order to stop returns when that is done."""
