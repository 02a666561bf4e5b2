"""The list of trials."""

from typing import Any

import numpy as np
import pyarrow as pa

from rollmill.reducer.estimates import Array
from rollmill.viewer.data.search import IN_PROMPTS
from rollmill.viewer.data.snapshot import Snapshot
from rollmill.viewer.pages.query import Query
from rollmill.viewer.pages.selection import (
    FILTERS,
    arms_of,
    filtered,
    labels_of,
    natural_order,
    summaries,
    trials_of,
)

_COLUMNS = {
    "outcome": "outcome",
    "task": "task_id",
    "arm": "line",
    "why": "failure",
    "repeat": "repeat",
    "reward": "reward",
    "steps": "steps",
    "cost": "cost_usd",
    "seconds": "duration_s",
    "policy": "policy_version",
}
"""The index column under each heading."""
_MOST_CHOICES = 200


def trials(snapshot: Snapshot, query: Query) -> dict[str, Any]:
    report, suite = snapshot.report, query.suite(snapshot.report)
    everywhere = query.choice("scope", ["all", "suite"] if query.search else ["suite", "all"]) == "all"
    by_suite = {remarks.suite: arms_of(snapshot, query, remarks.suite) for remarks in report.suites}
    every = [arm for own in by_suite.values() for arm in own]
    names = query.choices("arm", [arm.name for arm in every])
    kept, found = filtered(snapshot, query, [arm for arm in every if not names or arm.name in names])
    counts = np.bincount(snapshot.index.line[kept], minlength=len(report.arms))
    arms, suites = (every, list(by_suite)) if everywhere else (by_suite[suite], [suite])
    kept &= trials_of(snapshot, arms)

    labels = labels_of(snapshot)
    columns = _COLUMNS | {name: name for name in (*labels.metrics, *labels.metadata)}
    if sort := query.choice("sort", ["", *columns, *(f"-{name}" for name in columns)]):
        order = snapshot.remember(("order", sort), lambda: _order(snapshot, columns[sort.lstrip("-")], sort[0] == "-"))
        positions = order[kept[order]]
    else:
        positions = np.flatnonzero(kept)
    in_prompts = found.where[positions] == IN_PROMPTS if found else np.zeros(0, bool)
    if in_prompts.any() and not sort:
        positions = np.concatenate([positions[~in_prompts], positions[in_prompts]])
    paging = query.paging(len(positions))
    listed = positions[paging.rows]
    excerpts = snapshot.search(query.search).excerpts(listed) if found else {}
    choices = snapshot.remember(("choices", *suites), lambda: _choices(snapshot, suites))
    return {
        "suite": suite,
        "everywhere": everywhere and len(by_suite) > 1,
        "counts": {name: int(counts[[arm.line for arm in own]].sum()) for name, own in by_suite.items()},
        "arms": {arm.line: arm for arm in arms},
        "rows": summaries(snapshot, listed),
        "paging": paging,
        "search": found,
        "excerpts": excerpts,
        "in_prompts": int(in_prompts.sum()),
        "labels": labels,
        "choices": choices,
        "filters": {
            name: query.text(name) for name in (*FILTERS, "version", "run") if query.text(name) and name not in choices
        },
    }


def _choices(snapshot: Snapshot, suites: list[str]) -> dict[str, list[str]]:
    """What to offer for each filter, the most common first."""
    arms = [arm for arm in snapshot.report.arms if arm.suite in suites]
    causes = [snapshot.report.causes(suite) for suite in suites]
    index = snapshot.index
    lines = [line for line, arm in enumerate(snapshot.report.arms) if arm.suite in suites]
    stops = index.table["stop_reason"].filter(np.isin(index.line, lines)).drop_null().value_counts().to_pylist()
    offered = {
        "failure": [name for arm in arms for name in (*arm.failures.signatures, *arm.error_kinds)],
        "stop": [one["values"] for one in sorted(stops, key=lambda one: -one["counts"])],
        "field": [name for one in causes for name in one.fields],
        "tool": [name for one in causes for name in one.tools],
    }
    return {name: list(dict.fromkeys(values))[:_MOST_CHOICES] for name, values in offered.items() if values}


def _order(snapshot: Snapshot, column: str, descending: bool) -> Array:
    """Every position, with those that have no value last."""
    values = snapshot.index.column(column).combine_chunks()
    if pa.types.is_string(values.type) or pa.types.is_dictionary(values.type):
        coded = values.dictionary_encode()
        values = pa.array(np.argsort(natural_order(coded.dictionary))).take(coded.indices)
    key = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return np.argsort(-key if descending else key, kind="stable").astype(np.int32)
