"""The report of one suite."""

from typing import Any

from rollmill.reducer.html.overview import overviews
from rollmill.viewer.data.snapshot import Snapshot
from rollmill.viewer.pages.query import Query


def overview(snapshot: Snapshot, query: Query) -> dict[str, Any]:
    suite = query.suite(snapshot.report)
    return {"suite": suite, "overview": snapshot.remember(suite, lambda: overviews(snapshot.report, suite)[0])}
