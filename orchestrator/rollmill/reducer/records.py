"""What a report holds. These fields are the keys of its JSON, and docs/reports.md defines them."""

from typing import Literal, NamedTuple

from msgspec import Struct

from rollmill.reducer.estimates import Array


class Failures(Struct, kw_only=True):
    """Counts of failed trials, the most common label first."""

    count: int
    signatures: dict[str, int]
    differences: dict[str, int]
    silent: int
    fields: dict[str, int]
    tools: dict[str, int]


class Metric(Struct):
    mean: float
    ci95: tuple[float, float] | None
    tasks: int
    scored: int


class MetricDifference(Struct):
    delta: float
    ci95: tuple[float, float] | None
    tasks: int
    p_value: float
    p_adjusted: float = 1.0


class ArmSummary(Struct, kw_only=True):
    suite: str
    arm: str
    factors: dict[str, str]
    slice: str | None
    run: str
    baseline: bool
    simulated: bool
    provisional: bool
    reused_from: str | None
    forked_from: str | None
    tasks: int
    samples: int
    repeats: int
    stopped_after: int | None
    saved: int
    planned: int
    scored: int
    errors: int
    restarted: int
    passes: int
    pass_rate: float | None
    ci95: tuple[float, float] | None
    pass_rate_floor: float | None
    pass_rate_if_restarts_failed: float | None
    mean_reward: float | None
    metrics: dict[str, Metric]
    pass_at_k: dict[int, float | None]
    pass_hat_k: dict[int, float | None]
    thinkingbox_pass_hat_k: dict[int, float | None]
    tasks_at_k: dict[int, int]
    all_pass_tasks: int | None
    faulted: int
    recovery_rate: float | None
    mean_steps: float | None
    mean_tool_calls: float | None
    mean_input_tokens: float | None
    mean_output_tokens: float | None
    mean_duration_s: float | None
    median_duration_s: float | None
    p95_duration_s: float | None
    priced: int
    cost_usd: float | None
    cost_per_trial: float | None
    cost_per_success: float | None
    cost_per_reliable_task: float | None
    user_cost_usd: float | None
    judge_cost_usd: float | None
    pareto: bool | None = None
    models: dict[str, int]
    stop_reasons: dict[str, int]
    error_kinds: dict[str, int]
    tool_exceptions: dict[str, dict[str, int]] | None
    failures: Failures


class Comparison(Struct, kw_only=True):
    """An arm against the baseline or, where `factor` is set, one of its levels against the baseline's."""

    suite: str
    arm: str
    baseline: str
    factor: str | None = None
    slice: str | None
    simulated: bool
    provisional: bool
    tasks: int
    samples: int
    refused_tasks: int
    arm_rate: float
    baseline_rate: float
    delta: float
    ci95: tuple[float, float]
    p_value: float
    p_adjusted: float = 1.0
    verdict: Literal["better", "worse", "indistinguishable"] = "indistinguishable"
    detectable: float | None
    gained: int
    lost: int
    gained_tasks: list[str]
    lost_tasks: list[str]
    metrics: dict[str, MetricDifference]


class SuiteRemarks(Struct, kw_only=True):
    suite: str
    notes: list[str]
    """The suite's own: its upstream version and each departure from it."""
    warnings: list[str]
    """What a reader must know before trusting this suite's numbers."""


class Causes(NamedTuple):
    """How many of one suite's failed trials have each label, over all of its arms. The most common comes first."""

    differences: dict[str, int]
    fields: dict[str, int]
    tools: dict[str, int]


class Grid(NamedTuple):
    """One suite's results by task (rows) and arm (columns)."""

    task_ids: list[str]
    codes: Array
    """Of the tasks."""
    domains: list[str | None]
    arms: list[ArmSummary]
    passes: Array
    scored: Array
    errors: Array
