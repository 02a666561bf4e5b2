"""The suites that the simulated model knows, by the names that requests use."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from rollmill.simulator.request import BadRequest
from rollmill_envs.protocol import BaseSuite, TaskInfo
from rollmill_tasks.loader import SuiteRef, load_suite
from rollmill_workers.job import Cell


class Source(NamedTuple):
    ref: SuiteRef
    name: str | None = None
    """Default: the suite's own."""
    arm: str | None = None


Suites = Iterable[SuiteRef | Cell | Source]
"""A plan's cells are the surest: a sweep may rename a suite, and its arms may give it different options."""


def sources_of(suites: Suites) -> list[Source]:
    return [_source_of(each) for each in suites]


def _source_of(each: SuiteRef | Cell | Source) -> Source:
    if isinstance(each, Cell):
        return Source(each.source, each.suite, each.arm)
    return each if isinstance(each, Source) else Source(each)


class Catalogue:
    def __init__(self, suites: Suites) -> None:
        self._suites: dict[tuple[str, str | None], list[BaseSuite]] = {}
        for ref, name, arm in sources_of(suites):
            suite = load_suite(ref)
            for served_arm in {arm, None}:
                self._suites.setdefault((name or suite.info.name, served_arm), []).append(suite)
        # A generated suite makes a task afresh each time that it is asked.
        self.find = lru_cache(4096)(self._find)

    def _find(self, suite_name: str, arm: str, task_id: str) -> tuple[BaseSuite, TaskInfo]:
        suites = self._suites.get((suite_name, arm)) or self._suites.get((suite_name, None))
        if not suites:
            served = ", ".join(sorted({name for name, _ in self._suites}))
            raise BadRequest(f"The simulated model does not know the suite {suite_name!r}. It serves: {served}.")
        for suite in suites:
            try:
                suite.task_ids.index(task_id)
            except ValueError:
                continue
            return suite, suite.describe(task_id)
        raise BadRequest(f"The suite {suite_name!r} has no task {task_id!r}. Serve the sweep that you are running.")
