"""All the ways in which one task is graded, combined into one verdict."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from msgspec import structs

from rollmill_envs.blocking.calls import queueing
from rollmill_envs.blocking.scope import Scope
from rollmill_envs.checks import Check, check
from rollmill_envs.content import as_content
from rollmill_envs.disk.fixture import Limit
from rollmill_envs.disk.snapshot import DiskSnapshot
from rollmill_envs.errors import FailedSolution, InputError
from rollmill_envs.grade import Change, CheckResult, Grade, said
from rollmill_envs.grading.grader import Evidence, Grader
from rollmill_envs.grading.leeway import real_differences, rows_needed
from rollmill_envs.grading.repeatable import Repeatable
from rollmill_envs.grading.silence import meaning_of_none
from rollmill_envs.grading.verdict import as_answer, as_grade
from rollmill_envs.grading.words import mentions
from rollmill_envs.protocol import Activity, Ending, Message, Observation
from rollmill_envs.state.diff import as_data
from rollmill_envs.state.snapshot import Snapshot
from rollmill_envs.task import Task

FINAL_STATE = "final state"
Expected = tuple[list[Change], Snapshot]
"""What the solution changes, and the state that it leads to."""


class Rubric:
    """The reward is the lowest of the parts, so nothing makes up for a wrong state."""

    __slots__ = ("_checks", "_expected", "_grade", "_holds_at_start", "_solving", "_task", "repeatable")

    def __init__(self, task: Task, scope: Scope) -> None:
        self._task = task
        checks = [item if isinstance(item, Check) else check(item) for item in task.checks]
        self._checks = [(item, Grader(item.test, scope)) for item in checks]
        self._grade = None if task.grade is None else Grader(task.grade, scope)
        self._expected: Expected | None = None
        self._solving: tuple[asyncio.AbstractEventLoop, asyncio.Event] | None = None
        self._holds_at_start: dict[int, bool] = {}
        self.repeatable: Repeatable | None = None

    @property
    def _compares_state(self) -> bool:
        return self._task.solution is not None and self._task.match_solution

    def refuse_if_empty(self) -> None:
        if not (self._compares_state or self._checks or self._task.says or self._grade):
            raise InputError("nothing grades it. Give it a solution, checks, says or a grade function.")

    @property
    def wants(self) -> set[str]:
        """What its functions ask for, beside the final state."""
        graders = [self._grade, *(grader for _, grader in self._checks)]
        return {name for grader in graders if grader for name in grader.wants}

    @property
    def needs_judge(self) -> bool:
        return "judge" in self.wants

    async def expected(self, solve: Callable[[], Awaitable[Snapshot]], activity: Activity) -> Expected | None:
        """Run the solution, once for all trials unless it draws from a trial's random numbers."""
        # Feeds in one process share a suite but not a loop, and an event wakes only its own loop.
        while (solving := self._solving) and solving[0] is asyncio.get_running_loop():
            with queueing(activity):
                await solving[1].wait()
        if self.repeatable:
            self.repeatable.refuse_if_not()
        if self._expected or not self._compares_state:
            return self._expected
        solved = asyncio.Event()
        self._solving = asyncio.get_running_loop(), solved
        try:
            db = await solve()
            expected = db.changes(), db
            if isinstance(db, DiskSnapshot):
                self.repeatable = self.repeatable or Repeatable(self._task)
            if not db.used_rng:
                self._expected = expected
            return expected
        finally:
            self._solving = None
            solved.set()

    def rows_needed(self, expected: Expected | None) -> Limit:
        return partial(rows_needed, self._task, expected[1] if expected else None)

    async def grade(self, evidence: Evidence, expected: Expected | None) -> Grade:
        changes = evidence.db.changes()
        grade = Grade(1.0, True, [], changes)
        if expected:
            grade.expected = expected[0]
            grade.differences = real_differences(self._task, expected[1], evidence.db)
            require(grade, CheckResult(FINAL_STATE, not grade.differences, "goal"))
        for phrase in self._task.says:
            require(grade, said(phrase, any(mentions(reply, str(phrase)) for reply in evidence.replies)))
        if self._checks:
            results = [await self._check(index, evidence) for index in range(len(self._checks))]
            _merge(grade, Grade(partial_credit(results), all(result.passed for result in results), results))
        if self._grade:
            _merge(grade, await function_grade(self._grade, evidence))
        return grade

    async def _check(self, index: int, evidence: Evidence) -> CheckResult:
        item, grader = self._checks[index]
        passed, detail = await _verdict(grader, evidence)
        guardrail = item.guardrail
        if guardrail is None:
            guardrail = "judge" not in grader.wants and await self._held_at_start(index, evidence)
        return CheckResult(item.name, passed, "guardrail" if guardrail else "goal", detail, grader.reads_words)

    async def _held_at_start(self, index: int, evidence: Evidence) -> bool:
        if index not in self._holds_at_start:
            opening: list[Message] = [
                {"role": "user", "content": as_content(self._task.prompt or "")},
                {"role": "assistant", "content": ""},
            ]
            start = evidence.before
            if isinstance(start, DiskSnapshot):
                start.alters_schema = True  # It may read a table that only a solved task has.
            idle = replace(evidence, db=start, ending=Ending("finished", opening))
            try:
                self._holds_at_start[index], _ = await _verdict(self._checks[index][1], idle)
            except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError):
                # It reads something that only a solved task has.
                self._holds_at_start[index] = False
        return self._holds_at_start[index]


async def run_solution(task: Task, call: Callable[[str, dict[str, Any]], Awaitable[Observation]]) -> None:
    for number, step in enumerate(task.solution or (), 1):
        result = await call(step.name, as_data(dict(step.arguments)))
        if result.error:
            raise FailedSolution(f"The solution of task {task.id} fails at call {number}, {step.name}: {result.text}")


def partial_credit(results: Sequence[CheckResult]) -> float:
    """Goals met, over goals plus broken guardrails. With neither there is nothing to lose."""
    at_stake = [result.passed for result in results if result.kind == "goal" or not result.passed]
    return sum(at_stake) / len(at_stake) if at_stake else 1.0


async def function_grade(grader: Grader, evidence: Evidence) -> Grade:
    value = await grader(evidence)
    grade = as_grade(True if value is None and meaning_of_none(grader.function) else value)
    if grader.reads_words and not any(result.on_words for result in grade.checks):  # else its author says which
        grade.checks = [structs.replace(result, on_words=True) for result in grade.checks]
    return grade


async def _verdict(grader: Grader, evidence: Evidence) -> tuple[bool, str]:
    value = await grader(evidence)
    return as_answer(meaning_of_none(grader.function) if value is None else value)


def require(grade: Grade, result: CheckResult) -> None:
    _merge(grade, Grade(float(result.passed), result.passed, [result]))


def _merge(grade: Grade, part: Grade) -> None:
    grade.reward = min(grade.reward, part.reward)
    grade.passed = grade.passed and part.passed
    grade.checks += part.checks
    grade.differences += part.differences
    grade.metrics |= part.metrics
