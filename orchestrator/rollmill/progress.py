"""A running sweep's state, as the coordinator publishes it for displays and for `status`."""

from typing import Literal

from msgspec import Struct

INTERRUPTED = "interrupted"


class ArmProgress(Struct):
    suite: str
    arm: str
    planned: int
    simulated: bool = False
    scored: int = 0
    passed: int = 0
    errors: int = 0
    """Trials whose last attempt in this process failed."""


class LiveTrial(Struct):
    trial_id: str
    suite: str
    arm: str
    task_id: str
    repeat: int
    seconds: float
    waiting_for: str


class Progress(Struct, kw_only=True):
    arms: list[ArmProgress]
    state: Literal["starting", "running", "stopping", "finished"] = "starting"
    stop_reason: str | None = None
    """Why it finished with trials left to try."""
    pid: int | None = None
    updated_at: float = 0.0
    elapsed_s: float = 0.0
    live: int = 0
    waiting_for_quota: int = 0
    workers: int = 0
    trials_per_s: float = 0.0
    seconds_left: float | None = None
    calls: int = 0
    """Model calls by this process, as are `refusals` and `tokens`."""
    refusals: int = 0
    tokens: int = 0
    quota_use: dict[str, float] = {}
    """The share of each limit in use, by a readable name such as `local rpm`."""
    spent_usd: float | None = None
    """By all roles, failed attempts and earlier resumes."""
    estimated_usd: float = 0.0
    """The part of `spent_usd` that no reply reported."""
    estimate_note: str | None = None
    reserved_usd: float = 0.0
    """On top of `spent_usd`, for calls in flight and about to start."""
    budget_usd: float | None = None
    loop_lag_s: float = 0.0
    last_error: str | None = None
    slowest: list[LiveTrial] = []
