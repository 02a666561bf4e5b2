"""tau-bench's result file: one JSON array for one model on one domain."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from msgspec import UNSET, Struct, field

from rollmill.interchange.common import (
    Amount,
    Count,
    Origin,
    Result,
    Reward,
    Trial,
    checked,
    effort,
    json_array,
    json_text,
    stored_messages,
)
from rollmill_envs.digest import digest
from rollmill_envs.protocol import Message
from rollmill_workers.trial.transcript import RESULT_PREFIX

# tau-bench records its settings in the file's name, in exactly this form. Any other name is only a label.
_FILE_NAME = re.compile(
    r"(?P<strategy>tool-calling|few-shot|react|act)-(?P<model>.+)-(?P<temperature>\d+\.\d+)"
    r"_range_\d+--?\d+_user-(?P<user>.+)-(?P<user_strategy>llm|react|verify|reflection|human)_\d+"
)
_DOMAIN = re.compile("airline|retail", re.IGNORECASE)


class _Info(Struct):
    task: Any = None
    error: str | None = None
    traceback: str | None = None
    user_cost: Amount | None = None
    reward_info: Any = UNSET
    rollmill: Origin | None = None


class _Entry(Struct):
    task_id: int | str
    reward: Reward
    trial: Count | None = None
    info: _Info = field(default_factory=_Info)
    traj: list[Message] = []


def read(entries: list[Any], path: Path) -> Iterator[Result]:
    results = [checked(entry, _Entry, f"{path}, result {number}") for number, entry in enumerate(entries, 1)]
    system = (message for entry in results for message in entry.traj[:1] if message.get("role") == "system")
    domain = _domain_in(str(next(system, {}).get("content"))[:80])
    suite = domain or _domain_in(path.name)
    for entry in results:
        yield Result(
            suite=f"tau-bench:{suite}" if suite else "tau-bench",
            task_id=str(entry.task_id),
            repeat=entry.trial,
            settings=_settings(path.stem),
            label=published[1] if (published := re.fullmatch("(.+)-(?:airline|retail)", path.stem)) else None,
            source="tau-bench",
            columns={"domain": domain, "messages": json_text(entry.traj), **_outcome(entry)},
            origin=entry.info.rollmill,
        )


def _domain_in(text: str) -> str | None:
    named = {name.lower() for name in _DOMAIN.findall(text)}
    return named.pop() if len(named) == 1 else None


def _settings(stem: str) -> dict[str, str]:
    if parts := _FILE_NAME.fullmatch(stem):
        agent = {f"agent.{name}": parts[name] for name in ("model", "strategy", "temperature")}
        return agent | {"user.model": parts["user"], "suite.user_strategy": parts["user_strategy"]}
    return {}


def _outcome(entry: _Entry) -> dict[str, Any]:
    info = entry.info
    if info.error is not None:
        return {"kind": "crash", "error": info.error, "traceback": info.traceback}
    return {
        "reward": entry.reward,
        "passed": entry.reward >= 1 - 1e-6,
        "stop_reason": _stop_reason(entry),
        "user_cost_usd": info.user_cost,
        "task_hash": f"tau-bench:{digest(json_text(info.task))}" if info.task else None,
        **effort(entry.traj),
    }


def _stop_reason(entry: _Entry) -> str | None:
    last = entry.traj[-1] if entry.traj else {}
    text = str(last.get("content"))
    if last.get("role") == "user" and "###STOP###" in text:
        return "user_stop"
    if last.get("name") == "transfer_to_human_agents" or text == f"{RESULT_PREFIX}Transfer successful":
        return "transfer"
    # tau-bench writes null there when the steps run out before it grades.
    return "max_steps" if entry.info.reward_info is None else None


def write(trials: Iterable[Trial]) -> Iterator[str]:
    return json_array(map(_entry, trials))


def _entry(trial: Trial) -> dict[str, Any]:
    task_id, reward = trial["task_id"], trial.get("reward", 0.0)
    if "error" in trial:
        info = {"error": trial["error"], "traceback": trial["traceback"] or ""}
    else:
        info = {"user_cost": trial["user_cost_usd"], "reward_info": {"reward": reward}}
    return {
        "task_id": int(task_id) if re.fullmatch("0|[1-9][0-9]{0,17}", task_id) else task_id,
        "reward": reward,
        "info": {**info, "rollmill": Origin.of(trial)},
        "traj": stored_messages(trial),
        "trial": trial["repeat"],
    }
