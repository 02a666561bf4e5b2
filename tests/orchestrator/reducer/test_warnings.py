"""What a report says of relabelled, restarted, crashed and reused trials, and that status agrees with it."""

import json

import pytest

from rollmill.query.status import read_status
from tests.support.command import cli_here
from tests.support.synthetic_runs import error, journal, relabelled, row, rows_of, stored_run


def warning(report, words):
    (found,) = (text for text in report.suites[0].warnings if words in text)
    return found


def test_the_report_and_status_follow_the_current_sweep(tmp_path):
    rows = rows_of("a", [2, 2, 0, 0], 2, domain="old") + rows_of("b", [2], 2)
    run = stored_run(tmp_path, rows, [error("a", 4, 0), error("b", 4, 0)])
    tasks = {task: {"domain": "new", "group": "g"} for task in "124"} | {"3": {"dropped": True}}
    run = relabelled(run, {"a": {"arm": "big", "factors": {"agent.model": "big"}, "repeats": 1, "tasks": 4}}, tasks)
    report = run.report()
    (arm,) = report.arms
    assert (arm.arm, arm.factors) == ("big", {"agent.model": "big"})
    assert (arm.scored, arm.passes, arm.errors, arm.samples) == (3, 2, 1, 2)
    assert "7 trials" in warning(report, "count again if the sweep takes them back")
    assert [(a.slice, a.scored, a.errors) for a in run.report(by="domain").arms] == [("new", 2, 1), ("old", 1, 0)]
    assert [(a.arm, a.done, a.failed, a.left) for a in read_status(run).arms] == [("big", 3, 1, 0)]


def test_status_and_the_report_agree_on_a_crash_that_followed_another_error(tmp_path):
    run = stored_run(tmp_path, [row("a", 0, 0, True)], [error("a", task, 0, started_at=5.0) for task in range(3)])
    journal(run, errors=[error("a", 1, 0, kind="crash", error="killed"), error("a", 2, 0, kind="agent")])
    (arm,), status = run.report().arms, read_status(run)
    assert arm.error_kinds == {cause.kind: cause.trials for cause in status.causes} == {"crash": 1, "agent": 1}
    assert (arm.scored, arm.errors) == (status.arms[0].done, status.arms[0].failed) == (1, 2)
    assert (status.causes[0].trial_id, status.causes[0].error) == ("shop/a/1/0", "killed")
    said = cli_here("status", run.location).stdout
    assert "1 error of kind crash" in said and "errors" in said and "failed" not in said


def test_every_error_is_in_some_slice(tmp_path):
    run = stored_run(tmp_path, [row("a", 0, 0, True, domain="d")], [error("a", 0, 1), error("a", 1, 0)])
    assert [(arm.slice, arm.errors) for arm in run.report(by="domain").arms] == [("d", 1), ("(none)", 1)]


@pytest.mark.parametrize("kind", ["sweep", "feed"])
def test_restarted_trials_are_counted_and_bounded(tmp_path, kind):
    rows = [row("a", 0, 0, True, restarts=2), row("a", 0, 1, True), row("a", 1, 0, False, restarts=1)]
    rows += [row("a", 1, 1, False), *rows_of("b", [2, 1], 2)]
    run = stored_run(tmp_path, rows, kind=kind)
    keys = ("restarted", "pass_rate", "pass_rate_if_restarts_failed", "pass_rate_floor")
    arms = json.loads(run.report().render("json"))["arms"]
    assert [[arm[key] for key in keys] for arm in arms] == [[2, 0.5, 0.25, 0.25], [0, 0.75, 0.75, 0.75]]
    for by in (None, "repeat"):
        said = warning(run.report(by=by), "restarted")
        assert "a has 2 restarted trials" in said and "is 0.250" in said and "higher: 0.750" in said
    assert "and every restarted one" in run.report().render()


def test_crashes_of_the_agent_are_counted(tmp_path):
    rows = [row("a", task, 0, False, stop_reason="agent_error") for task in range(2)] + [row("a", 2, 0, False)]
    said = warning(stored_run(tmp_path, rows).report(), "agent_error")
    assert "2 trials" in said and f"`rollmill show {tmp_path}`" in said


def test_a_reused_run_is_marked_and_says_how_to_get_a_fresh_one(tmp_path):
    old, new = (stored_run(tmp_path / name, rows_of("a", [1], 1)) for name in ("old", "new run"))
    new = relabelled(new, reused_from="runs/first", unchecked_changes=["shop.py changed, unchecked."])
    report = old.report(new)
    assert [arm["reused_from"] for arm in report.to_dict()["arms"]] == [None, "runs/first"]
    assert f"`rollmill run '{new.location}' --out '{new.location}-fresh'`" in report.render()
    for format in ("table", "md", "latex", "html"):
        text = " ".join(report.render(format).split())
        assert all(words in text for words in ("replies of runs/first", "flatter", "shop.py changed, unchecked."))
    assert "[REUSED]" in report.render() and "REUSED" not in old.report().render()
    assert not old.report().suites[0].warnings
