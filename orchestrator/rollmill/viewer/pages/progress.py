"""How far each run has come, and how fast it is going."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from markupsafe import Markup

from rollmill.query.status import budget_of, spending
from rollmill.reducer.html.charts import plots
from rollmill.reducer.layout import grouped
from rollmill.reducer.records import ArmSummary
from rollmill.reducer.scan import NO_VALUE
from rollmill.spend import amounts
from rollmill.viewer.data.index import ERROR
from rollmill.viewer.data.snapshot import Snapshot
from rollmill.viewer.pages.query import Query

_LATEST_VERSIONS = 12


class Learning(NamedTuple):
    """One arm of a feed."""

    name: str
    chart: Markup
    latest: list[ArmSummary]


def progress(snapshot: Snapshot, query: Query) -> dict[str, Any]:
    runs = []
    for number, (label, now) in enumerate(snapshot.activities().items()):
        run, status = snapshot.runs[label], snapshot.statuses[label]
        runs.append(
            {
                "label": label,
                "run": run,
                "status": status,
                "now": now,
                "spending": amounts(*spending(run, now.progress, status.spent_usd - status.estimated_usd)),
                "budget": budget_of(run, now.progress),
                **_history(snapshot, number, label),
            }
        )
    return {"suite": query.suite(snapshot.report), "entries": runs}


def _history(snapshot: Snapshot, number: int, label: str) -> dict[str, Any]:
    def read() -> dict[str, Any]:
        index = snapshot.index
        own = index.having("run", number) & index.current & (index.outcome != ERROR)
        table = index.table.select(["started_at", "duration_s", "queued_s", "dropped"]).filter(own)
        dropped = table["dropped"].drop_null().value_counts().to_pylist()
        return {
            "throughput": _throughput(table.filter(table["started_at"].is_valid())),
            "learning": _learning(snapshot, label) if label in snapshot.by_version else [],
            "dropped": {entry["values"]: entry["counts"] for entry in dropped},
        }

    return snapshot.remember(("history", label), read)


def _throughput(table: Any) -> Markup | None:
    if len(table) < 2:
        return None
    starts = table["started_at"].cast(pa.int64()).to_numpy() / 1e6
    lengths = [np.nan_to_num(table[name].to_numpy()) for name in ("duration_s", "queued_s")]
    return plots.throughput(starts - starts.min() + sum(lengths))


def _learning(snapshot: Snapshot, label: str) -> list[Learning]:
    known = [part for part in snapshot.by_version[label].arms if part.slice != NO_VALUE and part.scored]
    found = []
    for parts in grouped(known, lambda part: (part.suite, part.arm)).values():
        parts.sort(key=lambda part: int(part.slice or 0))
        chart = plots.reward_by_version([int(p.slice or 0) for p in parts], [p.mean_reward or 0 for p in parts])
        found.append(Learning(snapshot.index.names[label, parts[0].arm], chart, parts[::-1][:_LATEST_VERSIONS]))
    return found
