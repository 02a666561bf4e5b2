"""The report of one suite: its arms against a baseline, or a new run against an old one."""

from typing import Any

from rollmill.reducer.html.overview import overview_of
from rollmill.reducer.records import Causes
from rollmill.viewer.data.snapshot import Snapshot
from rollmill.viewer.pages.query import Query
from rollmill_envs.errors import InputError


def overview(snapshot: Snapshot, query: Query) -> dict[str, Any]:
    suite, report = query.suite(snapshot.report), query.report(snapshot)
    baseline = next((arm.arm for arm in report.arms if arm.suite == suite and arm.baseline), None)
    made = snapshot.remember(("overview", suite, baseline), lambda: overview_of(report, suite))
    return {"suite": suite, "overview": made, "baseline": baseline}


def old_and_new(snapshot: Snapshot, query: Query) -> dict[str, Any]:
    if len(snapshot.comparable) < 2:
        raise InputError("To see two runs as old and new, name both: `rollmill view OLD NEW`.")
    old = query.choice("old", snapshot.comparable)
    new = query.choice("new", sorted(snapshot.comparable, key=lambda label: label == old))
    suite = query.suite(snapshot.report)
    values = {"suite": suite, "old": old, "new": new, "overview": None}
    if old == new:
        return values | {"problem": "Choose two different runs."}
    try:
        report = snapshot.comparison(old, new)
    except InputError as error:
        return values | {"problem": f"They cannot be compared: {error}."}
    if suite not in (remarks.suite for remarks in report.suites):
        return values | {"problem": f"Neither run has {suite}."}

    # The comparison has names of its own for runs and arms.
    labels, names = dict(zip(report.labels, (old, new), strict=True)), {}
    for arm in report.arms:
        own = arm.arm.removeprefix(f"{arm.run}/") if labels[arm.run] == old else arm.arm
        names[arm.arm] = snapshot.index.names[labels[arm.run], own]
    places = {arm.arm: place for place, arm in enumerate(snapshot.report.arms) if arm.suite == suite}
    arms = sorted((arm for arm in report.arms if arm.suite == suite), key=lambda arm: places[names[arm.arm]])
    made = snapshot.remember(("old and new", old, new, suite), lambda: overview_of(report, suite, arms))
    return values | {"overview": made._replace(names=names, causes=Causes({}, {}, {})), "gate": report.gate_failures}
