"""Which suites and tasks are trained on, and in what shares."""

import math
from collections.abc import Mapping
from itertools import islice
from numbers import Real
from typing import Any

from rollmill.feed.permission import require_trainable
from rollmill.sweep.plan import Plan, Selection
from rollmill.sweep.spec import Sweep
from rollmill_envs.errors import InputError
from rollmill_envs.hints import check_choice

_FLAG = "allow_test_split=True (--allow-test-split)"
_MOST_SEARCHED = 100_000
"""A generated suite may have no end."""
_SAMPLED = 1000


class Mix:
    """`changes` are what `set_mix` has made to the sweep's weights."""

    def __init__(
        self, sweep: Sweep, plan: Plan, allow_test_split: bool, changes: Mapping[str, float] | None = None
    ) -> None:
        self._sweep, self._plan, self._allow_test_split = sweep, plan, allow_test_split
        self.changes = dict(changes or {})
        records = plan.manifest.cells
        self.suites = {cell.suite: sweep.suites[at].weight for cell, at in zip(records, plan.entries, strict=True)}
        """All of the sweep's, with the weights that it gives."""
        given = self.suites | self.changes
        trainable = {cell.suite for cell in records if cell.training == "allowed"}
        # Beside tasks that are meant for training, test tasks are there for evaluation unless they have a weight.
        only_tests = not (trainable or any(self.suites.values()))
        self.cells: dict[str, list[int]] = {}
        """Those in the stream, by suite."""
        for at, cell in enumerate(records):
            weight = given[cell.suite]
            if weight != 0 and (cell.training == "allowed" or only_tests or (weight and cell.suite not in trainable)):
                require_trainable(cell.suite, cell.training, allow_test_split, _FLAG)
                self.cells.setdefault(cell.suite, []).append(at)
        if not self.cells:
            raise InputError("every suite is held out, which leaves nothing to train on. Give one a weight above 0.")
        self.trained = sorted(at for cells in self.cells.values() for at in cells)
        # A suite that only `set_mix` has stopped was trained on, so it has no claim on its tasks.
        self._held = [
            at
            for at, cell in enumerate(records)
            if at not in self.trained and (cell.training != "allowed" or self.suites[cell.suite] == 0)
        ]
        self._held_alike = [[at for at in self._held if _alike(plan.selections[at], own)] for own in plan.selections]
        """For each cell, the held-out ones that may list its tasks."""
        for at in self.trained:
            self._require_own_task(at)
        self.weighted = any(given[suite] for suite in self.cells)
        weights = {
            suite: given[suite] or 1 if self.weighted else sum(records[at].tasks for at in cells)
            for suite, cells in self.cells.items()
        }
        most = max(weights.values())
        total = sum(weight / most for weight in weights.values())
        self.shares = {suite: weight / most / total for suite, weight in weights.items()}

    def changed(self, weights: Any) -> "Mix":
        if not isinstance(weights, Mapping):
            raise InputError(f"set_mix takes weights by suite, as in {{{next(iter(self.suites))!r}: 2}}.")
        for suite, weight in weights.items():
            check_choice("suite", str(suite), self.suites)
            if isinstance(weight, bool) or not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
                raise InputError(f"the weight of {suite}: should be a number from 0 up, not {weight!r:.200}.")
        changes = self.changes | {str(suite): float(weight) for suite, weight in weights.items()}
        return Mix(self._sweep, self._plan, self._allow_test_split, changes)

    def trains(self, cell: int, task_id: str) -> bool:
        return cell in self.trained and not self._holders(cell, task_id)

    def _holders(self, cell: int, task_id: str) -> list[int]:
        selections = self._plan.selections
        return [at for at in self._held_alike[cell] if _shared(selections[cell], selections[at], task_id)]

    def _require_own_task(self, cell: int) -> None:
        ids, records = self._plan.selections[cell].task_ids, self._plan.manifest.cells
        if all(self._holders(cell, task_id) for task_id in islice(ids, _MOST_SEARCHED)):
            held = records[self._holders(cell, ids[0])[0]].suite
            raise InputError(
                f"{held} is held out and has every task of {records[cell].suite}, which leaves that nothing to train "
                f"on. Choose other `tasks` for one. If {held} is to be trained on later, start it with a weight and "
                "call set_mix."
            )

    def check_rollout(self, cell: int, task_id: str) -> None:
        """Trainers train on what they ask for, too."""
        for at in (cell, *self._holders(cell, task_id)):
            record = self._plan.manifest.cells[at]
            require_trainable(record.suite, record.training, self._allow_test_split, _FLAG)
            if record.training == "allowed" and at in self._held:
                raise InputError(
                    f"task {task_id!r} is held out, as {record.suite} has weight 0. To measure it, use `evaluate`. "
                    "To train on it, give the suite a weight with set_mix."
                )

    def trained_among(self, other: Selection) -> int:
        """How many of these tasks the stream has too, under whatever suite's name."""
        alike = {self._plan.selections[at]: at for at in self.trained if _alike(self._plan.selections[at], other)}
        return sum(
            any(_shared(other, own, task_id) and self.trains(at, task_id) for own, at in alike.items())
            for task_id in other.task_ids
        )

    def notices(self) -> list[str]:
        held = {cell.suite for at, cell in enumerate(self._plan.manifest.cells) if at not in self.trained}
        return [
            f"The test tasks of {suite} are held out of the stream, for `evaluate`."
            for suite, weight in self.suites.items()
            if suite in held and weight != 0
        ] + list(self._shared_notices())

    def _shared_notices(self) -> dict[str, None]:
        """A suite that only waits for `set_mix` takes its tasks from the others too, which may not be meant."""
        records, selections = self._plan.manifest.cells, self._plan.selections
        return {
            f"Tasks that {records[at].suite} lists are left out of {records[cell].suite} while it is held out.": None
            for cell in self.trained
            for at in self._held_alike[cell]
            if any(_shared(selections[at], selections[cell], one) for one in islice(selections[at].task_ids, _SAMPLED))
        }


def _alike(one: Selection, other: Selection) -> bool:
    """Whether they are of one suite. Options such as `split` matter only where tasks are generated from them."""
    if one.suite.info.name != other.suite.info.name:
        return False
    listed = not (one.suite.info.generated or other.suite.info.generated)
    return one.suite_hash == other.suite_hash or (listed and one.suite_identity == other.suite_identity)


def _shared(own: Selection, other: Selection, task_id: str) -> bool:
    return other.has(task_id) and other.identity(task_id) == own.identity(task_id)
