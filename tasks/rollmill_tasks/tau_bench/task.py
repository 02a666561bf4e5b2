"""A task, and its verdict on a finished episode."""

from collections.abc import Sequence, Set
from functools import cached_property
from typing import Any

from msgspec import Struct

from rollmill_envs.grade import Change, CheckResult, Grade, said
from rollmill_envs.state.diff import differences
from rollmill_tasks.tau_bench.domain import Database, Domain
from rollmill_tasks.tau_bench.state_hash import Effects

_GRADED_ENDINGS = frozenset({"user_stop", "transfer", "finished"})


class Action(Struct, frozen=True):
    name: str
    kwargs: dict[str, Any]


class TaskRecord(Struct, frozen=True):
    instruction: str
    actions: Sequence[Action]
    outputs: Sequence[str]


class Task:
    def __init__(self, domain: Domain, record: TaskRecord) -> None:
        self.domain = domain
        self.record = record

    @cached_property
    def _gold(self) -> tuple[Effects, list[Change]]:
        """What the task's own actions do. Some of them fail, and that is part of the expected state."""
        database = Database(self.domain)
        for action in self.record.actions:
            database.run(action.name, action.kwargs)
        return database.effects(), database.changes()

    def outputs_in(self, reply: str) -> list[str]:
        spoken = reply.lower().replace(",", "") if self.record.outputs else ""
        return [output for output in self.record.outputs if output.lower() in spoken]

    def grade(self, database: Database, outputs_said: Set[str], stop_reason: str) -> Grade:
        gold_effects, expected = self._gold
        changes = database.changes()
        matches = database.effects() == gold_effects
        checks = [CheckResult("database", matches, "goal" if gold_effects else "guardrail")]
        checks += [said(output, output in outputs_said) for output in self.record.outputs]
        if stop_reason not in _GRADED_ENDINGS:
            checks.append(CheckResult("conversation ends", False, "goal", f"cut off by {stop_reason}"))
        passed = all(check.passed for check in checks)
        return Grade(
            float(passed), passed, checks, changes, expected, [] if matches else differences(expected, changes)
        )
