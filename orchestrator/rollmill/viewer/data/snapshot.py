"""The viewed runs at one moment, and the keeping of that up to date."""

import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from typing import TypeVar, cast

from rollmill.compare.runs import RunComparison
from rollmill.query.activity import Activity, activity_of
from rollmill.query.status import status_of, unfinished
from rollmill.query.tables import Tables
from rollmill.reducer.estimates import Array
from rollmill.reducer.layout import label_runs
from rollmill.reducer.report import Report
from rollmill.store import labels
from rollmill.store.log import segments
from rollmill.store.reader import StoredRun
from rollmill.viewer.data.index import Index
from rollmill.viewer.data.search import Found, Search
from rollmill_envs.errors import InputError

_WAIT_S = 0.3
"""How long a page waits for new results. After that it shows the older ones."""
_REST = 3
"""Between two readings lie this many times the last one's length, so viewing takes little from a running sweep."""
_SEARCHES_KEPT = 8

_Value = TypeVar("_Value")


class Snapshot:
    def __init__(self, locations: Sequence[str], baseline: str | None) -> None:
        started = time.monotonic()
        runs = [StoredRun(location) for location in locations]
        self.runs = label_runs(runs)
        self.fingerprints = {label: _fingerprint(run) for label, run in self.runs.items()}
        self._tables = tables = {label: Tables(run) for label, run in self.runs.items()}
        for opened in tables.values():
            weakref.finalize(self, opened.close)
        self.report = Report(list(tables.values()), baseline=baseline)
        self.index = index = Index(tables, self.report.arms)
        self.statuses = {label: status_of(tables[label], run.holder()) for label, run in self.runs.items()}
        self.by_version = {
            label: Report([tables[label]], by="policy_version")
            for label, run in self.runs.items()
            if run.manifest.kind == "feed"
        }
        self._remembered: dict[Hashable, object] = {}
        self.search = lru_cache(_SEARCHES_KEPT)(lambda text: Search(index, text))
        self.searching_until = 0.0
        self.comparable = [label for label, run in self.runs.items() if run.manifest.kind not in ("feed", "fork")]
        """The runs that can be an old or a new one."""
        if len(self.comparable) > 1:
            with suppress(InputError):  # Its page says why.
                self.comparison(*self.comparable[:2])
        self.fresh_until = time.monotonic() + _REST * max(0, time.monotonic() - started - _WAIT_S)

    def remember(self, key: Hashable, make: Callable[[], _Value]) -> _Value:
        if key not in self._remembered:
            self._remembered[key] = make()
        return cast(_Value, self._remembered[key])

    def against(self, baseline: str) -> Report:
        return self.remember(("report", baseline), lambda: self.report.against(baseline)) if baseline else self.report

    def comparison(self, old: str, new: str) -> RunComparison:
        return self.remember(("runs", old, new), lambda: RunComparison(self._tables[old], self._tables[new]))

    def activities(self) -> dict[str, Activity]:
        """As of now, not of the snapshot."""
        return {
            label: activity_of(run, run.holder(), unfinished(self.statuses[label].arms))
            for label, run in self.runs.items()
        }

    def find(self, text: str, trials: Array) -> Found:
        """The search for this text in these trials, taken a little further."""
        found = self.search(text).advance(trials)
        if not found.done:
            self.searching_until = time.monotonic() + 5  # A newer snapshot would have to start again.
        return found


class SnapshotCache:
    """Holds the latest snapshot, and reads a new one when the runs change. For use from one thread."""

    def __init__(self, locations: Sequence[str], baseline: str | None = None) -> None:
        self._locations, self._baseline = locations, baseline
        self._snapshot = Snapshot(locations, baseline)
        self._reader = ThreadPoolExecutor(1)
        self._next: Future[Snapshot] | None = None

    def current(self) -> Snapshot:
        if time.monotonic() < self._snapshot.searching_until:
            return self._snapshot
        if self._next is None and self._outdated():
            self._next = self._reader.submit(Snapshot, self._locations, self._baseline)
        if self._next:
            reading, self._next = self._next, None
            try:
                self._snapshot = reading.result(_WAIT_S)
            except TimeoutError:
                self._next = reading
        return self._snapshot

    @property
    def behind(self) -> list[str]:
        """The runs that have results which the current snapshot lacks."""
        snapshot = self._snapshot
        return [label for label, run in snapshot.runs.items() if _fingerprint(run) != snapshot.fingerprints[label]]

    def _outdated(self) -> bool:
        resting = time.monotonic() < self._snapshot.fresh_until
        return any(not (resting and self._snapshot.runs[label].holder()) for label in self.behind)


def _fingerprint(run: StoredRun) -> list[object]:
    folder = run.folder
    files, root = folder.arrow("")
    changing = ["run.json", labels.NAME, *(names[-1] for names in segments(folder, "results").values())]
    stats = files.get_file_info([f"{root.rstrip('/')}/{name}" for name in changing])
    return [folder.names("trials"), folder.names("errors"), [(s.path, s.size, s.mtime_ns) for s in stats]]
