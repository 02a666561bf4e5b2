"""One flat JSON object for each trial, with the field names of QitOS's benchmark results, and then our own."""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct, structs

from rollmill.interchange.common import Amount, Count, Origin, Result, Reward, Trial, checked, json_lines
from rollmill_envs.errors import InputError

_OF_THE_ORIGIN = (
    *("arm", "factors", "baseline", "domain", "group", "simulated", "task_hash", "metadata", "metrics"),
    *("plan", "reused_from", "forked_from"),
)


class _Usage(Struct):
    model: str | None = None
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    user_cost_usd: Amount | None = None
    judge_cost_usd: Amount | None = None


class _Anatomy(Struct):
    """Of a scored trial."""

    tool_calls: Count | None = None
    tool_faults: Count | None = None
    restarts: Count | None = None
    failure: str | None = None
    difference_kinds: list[str] | None = None
    difference_fields: list[str] | None = None
    error_tools: list[str] | None = None


class _Line(Struct):
    task_id: str
    trial: Count
    env: str
    reward: Reward | None
    success: bool | None
    stop_reason: str | None = None
    steps: Count | None = None
    latency_seconds: Amount | None = None
    cost: Amount | None = None
    error: str | None = None
    kind: str | None = None


def write(trials: Iterable[Trial]) -> Iterator[str]:
    return json_lines(map(_line, trials))


def _line(trial: Trial) -> dict[str, Any]:
    tokens = trial.get("input_tokens"), trial.get("output_tokens")
    own = (*_OF_THE_ORIGIN, "trial_id", "error", "kind", *_Usage.__struct_fields__, *_Anatomy.__struct_fields__)
    return {
        "task_id": trial["task_id"],
        "trial": trial["repeat"],
        "env": trial["suite"],
        "reward": trial.get("reward"),
        "success": trial.get("passed"),
        "stop_reason": "error" if "error" in trial else trial["stop_reason"],
        "steps": trial.get("steps"),
        "latency_seconds": trial.get("duration_s"),
        "token_usage": None if None in tokens else sum(filter(None, tokens)),
        "cost": trial["cost_usd"],
        **{name: trial.get(name) for name in own},
    }


def read_line(value: Any, place: str) -> Result:
    line = checked(value, _Line, place)
    origin = checked(
        {name: value[name] for name in _OF_THE_ORIGIN if name in value} | {"suite": line.env}, Origin, place
    )
    columns = structs.asdict(checked(value, _Usage, place)) | {"cost_usd": line.cost}
    if line.error is not None:
        columns |= {"kind": line.kind or "environment", "error": line.error}
    elif line.reward is None or line.success is None:
        raise InputError(f"{place}: has neither `reward` and `success` nor `error`. Correct this result, or remove it.")
    else:
        anatomy = structs.asdict(checked(value, _Anatomy, place))
        columns |= {name: known for name, known in anatomy.items() if known is not None}
        columns |= {"reward": line.reward, "passed": line.success, "stop_reason": line.stop_reason}
        columns |= {"steps": line.steps, "duration_s": line.latency_seconds}
    return Result(
        suite=line.env, task_id=line.task_id, repeat=line.trial, source="rollmill", columns=columns, origin=origin
    )
