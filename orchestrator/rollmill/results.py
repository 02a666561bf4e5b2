"""A run, opened for reading."""

from contextlib import ExitStack
from typing import TYPE_CHECKING

from rollmill.query.tables import open_tables
from rollmill.reducer.report import Report
from rollmill.store.reader import StoredRun

if TYPE_CHECKING:
    from rollmill.compare.runs import RunComparison


class Run(StoredRun):
    """A run's `trials` and `errors` as pyarrow datasets of the rows as stored, and its `report`."""

    def report(self, *others: StoredRun, baseline: str | None = None, by: str | None = None) -> Report:
        """Reduce the trials, with those of any other runs, to scores and paired comparisons."""
        with ExitStack() as stack:
            return Report([stack.enter_context(open_tables(run)) for run in (self, *others)], baseline=baseline, by=by)

    def compare(self, new: StoredRun, *, allow_missing: bool = False) -> "RunComparison":
        """Each arm of a later run against its earlier self in this one.

        With `allow_missing`, the gate may pass although the later run lacks arms or many tasks.
        """
        from rollmill.compare.runs import RunComparison

        with open_tables(self) as before, open_tables(new) as now:
            return RunComparison(before, now, allow_missing)

    @property
    def complete(self) -> bool:
        """Whether every planned trial is scored."""
        scored, planned = self._coverage()
        return scored >= planned

    def __repr__(self) -> str:
        scored, planned = self._coverage()
        return f"<Run {self.location!r}: {scored:,} of {planned:,} trials scored>"

    def _coverage(self) -> tuple[int, int]:
        arms = self.report().arms
        return sum(arm.scored for arm in arms), sum(arm.planned for arm in arms)
