"""Upstream's score, each assertion's part in it, and what the trial changed."""

import json
import warnings
from collections.abc import Iterator
from typing import Any

from pydantic_core import PydanticSerializationError

from rollmill_envs.grade import Change, CheckResult, Grade
from rollmill_envs.state.diff import table_changes
from rollmill_tasks.automationbench.catalogue import TaskRow
from rollmill_tasks.automationbench.stand_ins import Chance
from rollmill_tasks.automationbench.upstream import Upstream


def grade_world(upstream: Upstream, task: TaskRow, seed: int, world: Any | None) -> Grade:
    """`world` is None if no tool needed one."""
    assertions = json.loads(task.assertions)
    with Chance(seed).in_effect(), warnings.catch_warnings(action="ignore"):  # pydantic warns of ill-typed writes.
        start = upstream.new_world(task)  # The same seed gives it the ids that the trial began with.
        changes = [] if world is None else list(_changes(start.model_dump(), world.model_dump()))
        true_at_start = [upstream.check(start, assertion) for assertion in assertions]
        state = {
            "info": {"assertions": assertions},
            "world": start if world is None else world,
            "initial_state": json.loads(task.seed_state),
        }
        try:
            reward = upstream.partial_credit(state)
        except (AttributeError, TypeError) as error:
            # Tools store what they are given. Any other crash is a checker's bug, which makes the trial an error.
            if not _met_ill_typed_value(error, state["world"]):
                raise
            cause = f"a checker cannot read a value that was written: {error}"
            return Grade(0.0, False, [CheckResult("well_typed", False, "guardrail", cause)], changes)
    checks = list(map(_check, state.get("_assertion_results", ()), true_at_start))
    return Grade(reward, reward == 1, checks, changes)


def _met_ill_typed_value(error: Exception, world: Any) -> bool:
    """Free-form fields have no schema, so there the sign is JSON of another type than the checker took it for."""
    if isinstance(error, AttributeError) and type(error.obj) in (str, int, float, bool, list, dict):
        return True
    try:
        world.model_dump(warnings="error")
    except PydanticSerializationError:
        return True
    return False


def _check(result: dict[str, Any], true_at_start: bool) -> CheckResult:
    parameters = result["params"]
    detail = json.dumps(parameters, ensure_ascii=False)
    if parameters.get("scored") is False or parameters.get("excluded") is True:
        return CheckResult(result["type"], result["passed"], "ignored", detail)
    # `excluded: false` earns a point even when it was true at the start.
    is_guardrail = true_at_start and parameters.get("excluded") is not False
    return CheckResult(result["type"], result["passed"], "guardrail" if is_guardrail else "goal", detail)


def _changes(start: dict[str, Any], end: dict[str, Any]) -> Iterator[Change]:
    for app, collections in end.items():
        if collections == start[app]:
            continue
        for name, records in collections.items():
            if records != start[app].get(name):
                yield from table_changes(f"{app}.{name}", _by_key(start[app].get(name)), _by_key(records))


def _by_key(records: Any) -> dict[str, Any]:
    """A list's records by their id, or by position where they have none that tells them apart."""
    if isinstance(records, dict):
        return records
    if not isinstance(records, list):
        return {"": records}
    keyed: dict[str, Any] = {}
    for position, record in enumerate(records):
        key = str(record.get("id", position) if isinstance(record, dict) else position)
        keyed[f"{key}#{position}" if key in keyed else key] = record
    return keyed
