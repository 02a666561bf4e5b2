"""Which task the stream visits next, by its mix and its sampler, and which visits are still open. No I/O."""

import inspect
import json
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from random import Random
from typing import Any

import structlog

from rollmill.feed.engine.mix import Mix
from rollmill.feed.engine.records import Finished, Position
from rollmill.feed.engine.tasks import Cycle, Tasks
from rollmill.feed.errors import FeedError, failure_of
from rollmill.feed.groups import make_group
from rollmill.feed.samplers import Sampler
from rollmill.sweep.plan import Plan
from rollmill_envs.errors import InputError

_MOST_SKIPS = 100_000
_OFFERS = 1024


def fits(position: Position, plan: Plan, mix: Mix) -> bool:
    """Whether the position is one in this plan's tasks, to which held-out suites may have been added."""
    return position.order_id in (Cycle(plan).id, Cycle(plan, mix.trained).id)


class Order:
    """A visit's position is its number in the stream. `fail` is told when the sampler goes wrong."""

    def __init__(
        self, plan: Plan, mix: Mix, sampler: Sampler | None, saved: Position, fail: Callable[[FeedError], None]
    ) -> None:
        self._plan, self._sampler, self._fail, self._tasks = plan, sampler, fail, Tasks(plan)
        self._by_suite = sampler is not None and "suite" in inspect.signature(sampler.next).parameters
        self._id, self._next = Cycle(plan).id, saved.next
        self._drawn, self._credit = Counter(saved.drawn), dict(saved.credit)
        self._open: dict[int, tuple[int, str]] = {}
        """The cell and task of each visit that was neither delivered nor dropped."""
        if saved.pending_tasks is None:  # Format 1 had one cycle, and its positions were the stream's.
            cycle = Cycle(plan) if saved.order_id == self._id else Cycle(plan, mix.trained)
            self._drawn[cycle.id] = saved.next
            self._open = {position: cycle.at(position) for position in saved.pending}
        for position, (suite, arm, task_id) in zip(saved.pending, saved.pending_tasks or (), strict=False):
            for at, cell in enumerate(plan.job.cells):
                # An arm is often named after its model, which may now be the checkpoint.
                fitting = cell.suite == suite and (cell.arm == arm or position not in self._open)
                if fitting and plan.selections[at].has(task_id):
                    self._open[position] = at, task_id
        self._redo = deque(sorted(self._open))
        self._observed = self._open.keys() & saved.observed
        self._offered = deque(saved.offered, _OFFERS)
        self._offers = Counter(self._offered)
        self.follow(mix.changed({suite: weight for suite, weight in saved.mix.items() if suite in mix.suites}))
        self._restore_sampler(saved)

    def follow(self, mix: Mix) -> None:
        self.mix = mix
        self._cycles = {suite: Cycle(self._plan, cells) for suite, cells in mix.cells.items()}
        self._whole = Cycle(self._plan, mix.trained)

    def take(self) -> tuple[int, int, str] | None:
        """A position, with its cell and task. None if the sampler has failed."""
        while self._redo:
            if self.is_trained(position := self._redo.popleft()):
                return position, *self._open[position]
            self.close(position)
        with self._guard():
            task = self._open[self._next] = self._choose()
            self._next += 1
            return self._next - 1, *task
        return None

    def adopt(self, group: Finished) -> bool:
        """Let a group from an earlier process stand for its visit, if that is still to be made."""
        if group.position is None or group.position not in self._redo:
            return False
        cell, task_id = self._open[group.position]
        if (self._plan.job.cells[cell].suite, task_id) != (group.rows[0].suite, group.rows[0].task_id):
            return False
        self._redo.remove(group.position)
        return True

    def is_trained(self, position: int) -> bool:
        return self.mix.trains(*self._open[position])

    def observe(self, group: Finished) -> None:
        """Once for each visit, also for one that is made again from a checkpoint."""
        if self._sampler is not None and group.position is not None and group.position not in self._observed:
            self._observed.add(group.position)
            seen = make_group(group.id, group.oldest_version, group.rows)
            with self._guard():
                self._sampler.observe(seen)

    def close(self, position: int) -> None:
        del self._open[position]
        self._observed.discard(position)

    def position(self) -> Position:
        cells, pending = self._plan.job.cells, sorted(self._open)
        tasks = [
            [cells[cell].suite, cells[cell].arm, task_id] for cell, task_id in map(self._open.__getitem__, pending)
        ]
        position = Position(self._id, next=self._next, pending=pending, pending_tasks=tasks, mix=dict(self.mix.changes))
        position.drawn, position.credit, position.offered = dict(self._drawn), dict(self._credit), [*self._offered]
        if self._sampler is not None:
            with self._guard():
                self._sampler_state = _as_json(self._sampler.state_dict())
            position.sampler, position.sampler_state = type(self._sampler).__name__, self._sampler_state
            position.observed = sorted(self._observed)
        return position

    def _restore_sampler(self, saved: Position) -> None:
        name = None if self._sampler is None else type(self._sampler).__name__
        if saved.sampler not in (None, name):
            self._observed.clear()
            structlog.get_logger().warning("the saved state of another sampler is not used", sampler=saved.sampler)
        if self._sampler is not None:
            try:
                if saved.sampler == name:
                    self._sampler.load_state_dict(_as_json(saved.sampler_state))
                self._sampler_state = _as_json(self._sampler.state_dict())
            except Exception as error:
                raise InputError(str(failure_of("the sampler", error))) from error

    def _choose(self) -> tuple[int, str]:
        suite = self._next_suite() if self._by_suite else None
        if chosen := self._ask_sampler(suite):
            return chosen
        cycle = self._cycles[suite or self._next_suite()] if suite or self.mix.weighted else self._whole
        while True:
            task = cycle.at(self._drawn[cycle.id])
            self._drawn[cycle.id] += 1
            if self.mix.trains(*task):
                return task

    def _next_suite(self) -> str:
        """The one that is furthest behind its share, so that even a small batch has the mix."""
        for suite, share in self.mix.shares.items():
            self._credit[suite] = self._credit.get(suite, 0.0) + share
        suite = max(self.mix.shares, key=self._credit.__getitem__)
        self._credit[suite] -= 1
        return suite

    def _ask_sampler(self, suite: str | None) -> tuple[int, str] | None:
        sampler: Any = self._sampler
        if sampler is None:
            return None
        cells = self.mix.cells[suite] if suite else self.mix.trained
        for skipped in range(_MOST_SKIPS):
            if (name := sampler.next(suite=suite) if suite else sampler.next()) is None:
                return None
            if found := [task for task in self._tasks.matches(name) if task[0] in cells and self.mix.trains(*task)]:
                chosen, *others = {self._plan.job.cells[cell].suite for cell, _ in found}
                if others:
                    raise InputError(f"task {name!r} is in several suites. Write it as SUITE/{name}.")
                if suite or self._keeps_to_mix(chosen, skipped):
                    return found[hash((self._next, self._plan.seed)) % len(found)]  # one of the suite's arms
        raise InputError(f"{_MOST_SKIPS:,} of its tasks in a row are {f'not in {suite}' if suite else 'held out'}.")

    def _keeps_to_mix(self, suite: str, skipped: int) -> bool:
        """Thin out the suites that the sampler names too often. By chance, or one that cycles would lose tasks."""
        if not (self.mix.weighted and len(self.mix.shares) > 1):
            return True
        if len(self._offered) == _OFFERS:
            self._offers[self._offered[0]] -= 1
        self._offered.append(suite)
        self._offers[suite] += 1
        wanted = {name: share / self._offers[name] for name, share in self.mix.shares.items() if self._offers[name]}
        return Random(f"{self._plan.seed} {self._next} {skipped}").random() * max(wanted.values()) <= wanted[suite]

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._fail(failure_of("the sampler", error))


def _as_json(state: Any) -> Any:
    """A copy that is what a restart would read."""
    try:
        return json.loads(json.dumps(state, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise InputError(f"its state_dict() should be JSON data ({error}).") from None
