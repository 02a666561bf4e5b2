"""AutomationBench's export: one JSON object for one model, with one result for each task."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec
from msgspec import UNSET, Struct, UnsetType, field

from rollmill.interchange.common import (
    Amount,
    Count,
    Origin,
    Result,
    Reward,
    Trial,
    checked,
    encoded,
    json_array,
    json_text,
    stored_messages,
)
from rollmill_envs.grade import CheckResult, Grade
from rollmill_envs.protocol import Message

_TOTALS = {
    "total_input_tokens": "input_tokens",
    "total_output_tokens": "output_tokens",
    "total_cached_input_tokens": "cached_input_tokens",
    "total_reasoning_tokens": "reasoning_tokens",
    "total_tool_calls": "num_tool_calls",
}


class _Meta(Struct):
    model: str | None = None
    toolset: str | None = None
    reasoning_effort: str | UnsetType | None = UNSET
    benchmark_version: str | None = None
    max_steps: int | None = None


class _Summary(Struct):
    aborted_tasks: list[str] = []


class _Export(Struct):
    tasks: list[Any]
    meta: _Meta
    summary: _Summary = field(default_factory=_Summary)


class _Assertion(Struct):
    passed: bool
    type: str = "assertion"
    excluded: bool = False


class _Task(Struct):
    name: str
    score: Reward
    passed: bool
    steps: Count | None = None
    num_tool_calls: Count | None = None
    input_tokens: Count | None = None
    cached_input_tokens: Count | None = None
    output_tokens: Count | None = None
    reasoning_tokens: Count | None = None
    cost: Amount | None = None
    model_time_s: Amount | None = None
    tool_time_s: Amount | None = None
    assertion_results: list[_Assertion] = []
    messages: list[Message] = []
    errors: list[Any] = []
    died_on_refusal: bool = False
    task_contract_sha256: str | None = None
    rollmill: Origin | None = None


def read(document: dict[str, Any], path: Path) -> Iterator[Result]:
    export = checked(document, _Export, str(path))
    meta, aborted = export.meta, set(export.summary.aborted_tasks)
    effort = None if meta.reasoning_effort is UNSET else meta.reasoning_effort or "default"
    known = {"agent.model": meta.model, "agent.reasoning_effort": effort, "suite.toolset": meta.toolset}
    for number, value in enumerate(export.tasks, 1):
        task = checked(value, _Task, f"{path}, task {number}")
        columns = {
            "domain": task.name.partition(".")[0] if "." in task.name else None,
            "task_hash": task.task_contract_sha256 and f"automationbench:{task.task_contract_sha256}",
            "messages": json_text([_as_chat(message) for message in task.messages]),
            "cost_usd": task.cost,
        }
        yield Result(
            suite="automationbench",
            task_id=task.name,
            settings={name: level for name, level in known.items() if level},
            source=f"AutomationBench {meta.benchmark_version or ''}".strip(),
            columns=columns | _outcome(task, meta, task.name in aborted),
            origin=task.rollmill,
        )


def _outcome(task: _Task, meta: _Meta, aborted: bool) -> dict[str, Any]:
    # `errors` also lists calls that were retried, so a trial that went on to earn something keeps its score.
    stopped_by_error = task.errors and not task.died_on_refusal and (task.score == 0 or task.steps == 0)
    if not task.passed and (aborted or stopped_by_error):
        cause = task.errors[-1] if task.errors else "The trial was cut off with steps to spare."
        return {"kind": "agent_endpoint", "error": str(cause)}
    checks = [CheckResult(a.type, a.passed, "ignored" if a.excluded else "goal") for a in task.assertion_results]
    ending = None
    if task.steps is not None and meta.max_steps is not None:
        ending = "max_steps" if task.steps >= meta.max_steps else "finished"
    tool_time_s = 0.0 if task.rollmill else task.tool_time_s  # an export's model time is the whole
    return {
        "reward": task.score,
        "passed": task.passed,
        "stop_reason": "refusal" if task.died_on_refusal else ending,
        "steps": task.steps,
        "tool_calls": task.num_tool_calls,
        "input_tokens": task.input_tokens,
        "cached_tokens": task.cached_input_tokens,
        "output_tokens": task.output_tokens,
        "reasoning_tokens": task.reasoning_tokens,
        "duration_s": None if task.model_time_s is None or tool_time_s is None else task.model_time_s + tool_time_s,
        "grade": json_text(msgspec.to_builtins(Grade(task.score, task.passed, checks))),
    }


def _as_chat(message: Message) -> Message:
    """Calls may be stored flat, as {id, name, arguments}, or as JSON text."""
    if not isinstance(message.get("tool_calls"), list):
        return message
    calls = []
    for stored in message["tool_calls"]:
        call = json.loads(stored) if isinstance(stored, str) else stored
        if isinstance(call, dict) and "function" not in call:
            function = {"name": call.get("name"), "arguments": call.get("arguments")}
            call = {"id": call.get("id"), "type": "function", "function": function}
        calls.append(call)
    return message | {"tool_calls": calls}


def write(trials: Iterable[Trial]) -> Iterator[str]:
    """The tasks come first, so that they need not wait in memory for their totals."""
    usage: list[dict[str, Any]] = []
    sums: Counter[str] = Counter()
    domains: dict[str, None] = {}
    meta: dict[str, Any] = {"timestamp": datetime.now(UTC).isoformat()}

    def tasks() -> Iterator[dict[str, Any]]:
        for number, trial in enumerate(trials, 1):
            task = _task(number, trial)
            sums.update({name: task[name] or 0 for name in ("score", "passed", "cost", *_TOTALS.values())})
            sums.update(errors="errors" in task, unpriced=task["cost"] is None)
            tokens = {name: task[name] for name in ("input_tokens", "output_tokens")}
            total = {"total_tokens": sum(count or 0 for count in tokens.values()), "cost": task["cost"]}
            usage.append({"task_id": number, "task_name": task["name"], **tokens, **total})
            domains[trial["domain"]] = None
            meta.update(model=trial["arm"] + " (simulated)" * trial["simulated"], simulated=trial["simulated"])
            meta.update(toolset=trial["factors"].get("suite.toolset"))
            yield task

    yield '{"tasks": '
    yield from json_array(tasks())
    cost = None if sums["unpriced"] else sums["cost"]
    summary = {
        "avg_score": sums["score"] / max(len(usage), 1),
        "pass_rate": sums["passed"] / max(len(usage), 1),
        "passed_count": int(sums["passed"]),
        "failed_count": len(usage) - sums["passed"],
        **{name: sums[column] for name, column in _TOTALS.items()},
        "total_cost": cost,
        "cost_formatted": "N/A" if cost is None else f"${cost:.2f}",
        "tasks_with_errors": int(sums["errors"]),
    }
    meta.update(domains=list(filter(None, domains)), total_tasks=len(usage))
    yield f', "meta": {encoded(meta)}, "summary": {encoded(summary)}, "usage_by_task": {encoded(usage)}}}\n'


def _task(number: int, trial: Trial) -> dict[str, Any]:
    checks = msgspec.json.decode(trial.get("grade") or "{}").get("checks", [])
    results = [_Assertion(check["passed"], check["name"], check["kind"] == "ignored") for check in checks]
    return {
        "id": number,
        "name": trial["task_id"],
        "score": trial.get("reward", 0.0),
        "passed": trial.get("passed", False),
        "assertions_total": sum(not result.excluded for result in results),
        "assertions_passed": sum(result.passed and not result.excluded for result in results),
        "assertion_results": results,
        **{name: trial.get(name) for name in ("input_tokens", "output_tokens", "reasoning_tokens", "steps")},
        "cached_input_tokens": trial.get("cached_tokens"),
        "num_tool_calls": trial.get("tool_calls"),
        "model_time_s": trial.get("duration_s"),
        "cost": trial["cost_usd"],
        "messages": stored_messages(trial),
        "rollmill": Origin.of(trial),
        **({"errors": [trial["error"]]} if "error" in trial else {}),
    }
