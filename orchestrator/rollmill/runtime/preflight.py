"""The check before paying: a sample of each suite's tasks is played with its solution and with an idle agent.

These plays go to the run's own workers ahead of its trials, so they have the same isolation and timeouts.
"""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from rollmill.runtime.schedule import Source, lease_for
from rollmill.sweep.plan import Plan, Selection
from rollmill_envs.digest import digest
from rollmill_envs.errors import FailedSolution
from rollmill_envs.grade import CheckResult, unmet
from rollmill_envs.grading.rubric import FINAL_STATE
from rollmill_envs.protocol import Call
from rollmill_envs.sandbox.backend import SandboxError
from rollmill_envs.suite import Suite, graders_want, is_solved_in_its_sandbox
from rollmill_tasks.loader import BUILT_IN
from rollmill_workers.messages import Lease, Script
from rollmill_workers.rows import ErrorRow, Row

SAMPLE = 8
_AUDIT = "`rollmill audit` checks every task."


@dataclass
class _Sample:
    """One suite's sampled tasks, and how their plays went."""

    name: str
    selection: Selection
    cells: list[int]
    task_ids: list[str]
    results: dict[Script, dict[str, Row | ErrorRow]] = field(default_factory=lambda: {"solution": {}, "idle": {}})

    @cached_property
    def solutions(self) -> dict[str, Sequence[Call]]:
        suite, solutions = self.selection.suite, {}
        for task_id in self.task_ids:
            with suppress(Exception):  # a generated task that cannot be made is an error of its own trials
                # A solution that nothing is matched with may act on something outside the state.
                matched = not isinstance(suite, Suite) or suite.task(task_id).match_solution
                matched = matched or (isinstance(suite, Suite) and is_solved_in_its_sandbox(suite, task_id))
                if matched and (solution := suite.describe(task_id).solution) is not None:
                    solutions[task_id] = solution
        return solutions

    def refusal(self, *, under_way: bool) -> str | None:
        """A run that has scores goes on despite a failing solution, since that makes none of them too high."""
        ends = self.results["idle"].values()
        if failed := [end.error for end in ends if isinstance(end, ErrorRow) and _is_of_type(end, SandboxError)]:
            return f"{self.name}: its sandbox cannot start. {failed[0].partition(': ')[2]} No model was called."
        if all(map(self._solution_is_vacuous, self.task_ids)):
            return (
                f"{self.name}: the solution changes nothing in the state in any sampled task "
                f"({', '.join(self.task_ids)}), and nothing else grades them, so an agent that does nothing would "
                "pass. Have the tools write to the state that they are handed, or add a grade function, checks or says."
            )
        for task_id, reason in () if under_way else self._failed_solutions():
            if not self._needs_more_than_its_solution(task_id):
                return (
                    f"{self.name}: task {task_id} fails with its own solution ({reason}). No model was called. "
                    f"Correct the solution, the tool or the grader, or leave the task out. {_AUDIT}"
                )
        return None

    def findings(self) -> Iterator[str]:
        idle = [(task_id, self.results["idle"][task_id]) for task_id in self.task_ids]
        raised = {
            task_id: end.error.splitlines()[0]
            for task_id, end in idle
            if isinstance(end, ErrorRow) and end.kind == "grader"
        }
        found: dict[str, Collection[str]] = {
            "An agent that does nothing passes {}.": [
                task for task, end in idle if isinstance(end, Row) and end.passed
            ],
            "The solution, followed by the task's `answer`, fails {}.": dict(self._failed_solutions()),
            "The grader raises when the agent does nothing in {}, so such trials get no score instead of 0.": raised,
        }
        for text, task_ids in found.items():
            if task_ids:
                which = f"{len(task_ids)} of {len(self.task_ids)} sampled tasks ({', '.join(task_ids)})"
                cause = f" It raised {next(iter(raised.values()))[:200]}." if task_ids is raised else ""
                if any(map(self._solution_is_vacuous, task_ids)):
                    cause = " Some solutions change nothing: tools must write to the state that they are handed."
                yield f"{text.format(which)}{cause} {_AUDIT}"

    def _solution_is_vacuous(self, task_id: str) -> bool:
        idle = self.results["idle"][task_id]
        if not (isinstance(idle, Row) and idle.passed and self.solutions.get(task_id)):
            return False
        return [check.name for check in _checks(idle)] == [FINAL_STATE]

    def _failed_solutions(self) -> Iterator[tuple[str, str]]:
        """An outage or a grader's bug says nothing about the solution, and nor does a stand-in judge's verdict."""
        for task_id in self.task_ids:
            end = self.results["solution"].get(task_id)
            if isinstance(end, ErrorRow) and _is_of_type(end, FailedSolution):
                yield task_id, end.error.partition(": ")[2]
            elif isinstance(end, Row) and not (end.passed or end.traceback) and end.judge_input_tokens == 0:
                failed = unmet(_checks(end))
                yield task_id, f"not met: {failed}" if failed else f"its reward is {end.reward:g}"

    def _needs_more_than_its_solution(self, task_id: str) -> bool:
        suite, solved, idle = self.selection.suite, self.results["solution"][task_id], self.results["idle"][task_id]
        if isinstance(solved, ErrorRow):
            return False
        if isinstance(idle, Row) and solved.reward > idle.reward:  # a shaped reward may never reach 1
            return True
        if not isinstance(suite, Suite):
            return "user" in suite.info.needs
        return not graders_want(suite, task_id).isdisjoint({"messages", "reply", "raw_reply"})


class Preflight:
    """A source that holds back another's trials until the sample has been played."""

    def __init__(self, plan: Plan, trials: Source, under_way: Collection[int], on_done: Callable[[], None]) -> None:
        """`under_way` has the cells with scored trials. `on_done` is called once the cells have their findings."""
        self._plan, self._trials, self._under_way, self._on_done = plan, trials, under_way, on_done
        self._samples = list(_samples(plan))
        self._waiting = [lease for sample in self._samples for lease in self._leases(sample)]
        self._unplayed = len(self._waiting)
        self.refusal: str | None = None

    @property
    def remaining(self) -> int:
        return 0 if self.refusal else len(self._waiting) + self._trials.remaining

    @property
    def open_ended(self) -> bool:
        return not self.refusal and self._trials.open_ended

    def take(self, admit: Callable[[int], bool]) -> Lease | None:
        if not (self._unplayed or self.refusal):
            return self._trials.take(admit)
        return self._waiting.pop() if self._waiting and admit(self._waiting[-1].cell) else None

    def ended(self, lease: Lease, result: Row | ErrorRow) -> bool:
        if lease.script is None:
            return self._trials.ended(lease, result)
        sample = next(sample for sample in self._samples if lease.cell in sample.cells)
        sample.results[lease.script][lease.task_id] = result
        self._unplayed -= 1
        if not self._unplayed:
            self._conclude()
        return False

    def _leases(self, sample: _Sample) -> Iterator[Lease]:
        for task_id in sample.task_ids:
            for script in sample.results:
                if script == "idle" or task_id in sample.solutions:
                    lease = lease_for(self._plan, sample.cells[0], task_id, 0)
                    lease.trial_id, lease.script = digest([lease.trial_id, script]), script
                    yield lease

    def _conclude(self) -> None:
        for sample in self._samples:
            under_way = any(cell in self._under_way for cell in sample.cells)
            self.refusal = self.refusal or sample.refusal(under_way=under_way)
            for cell in sample.cells:
                self._plan.manifest.cells[cell].findings = list(sample.findings())
        self._on_done()


def _samples(plan: Plan) -> Iterator[_Sample]:
    """Built-in benchmarks keep their flaws, and name them in their notes."""
    cells: dict[Selection, list[int]] = {}
    for position, (cell, selection) in enumerate(zip(plan.job.cells, plan.selections, strict=True)):
        if selection.suite.info.replayable and cell.source.use not in BUILT_IN:
            cells.setdefault(selection, []).append(position)
    for selection, positions in cells.items():
        yield _Sample(plan.job.cells[positions[0]].suite, selection, positions, selection.sample(SAMPLE))


def _is_of_type(row: ErrorRow, kind: type[Exception]) -> bool:
    return kind.__name__ in row.error.partition(":")[0]


def _checks(row: Row) -> list[CheckResult]:
    return [CheckResult(**check) for check in json.loads(row.grade).get("checks", ())]
