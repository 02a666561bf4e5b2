"""One flat JSON object for each trial, with the field names of QitOS's benchmark results."""

from collections.abc import Iterable, Iterator
from typing import Any

from rollmill.interchange.common import Trial, json_lines


def write(trials: Iterable[Trial]) -> Iterator[str]:
    return json_lines(map(_line, trials))


def _line(trial: Trial) -> dict[str, Any]:
    tokens = trial.get("input_tokens"), trial.get("output_tokens")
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
        **{name: trial.get(name) for name in ("arm", "factors", "domain", "simulated", "trial_id", "error")},
    }
