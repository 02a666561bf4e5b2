import json

import numpy as np
import pytest
import typer

from rollmill.cli import compare
from rollmill.compare.edits import Edits, in_words
from rollmill.reducer.formats.documents import FORMATS
from rollmill_envs.errors import InputError
from tests.support.counter import cli, serving
from tests.support.function_model import run
from tests.support.known_sweeps import World, gate
from tests.support.quiz import Quizzed, quiz_sweep
from tests.support.synthetic_runs import error, relabelled, rows_of, stored_run

GOOD, BAD = [2, 2, 1, 2, 0] * 6, [0, 1, 0, 0, 0] * 6


@pytest.fixture
def model():
    with serving(Quizzed()) as served:
        yield served


def runs(tmp_path, old, new, errors=(), **plan):
    """Each run is its arms' passes by task, of 2 repeats."""
    rows = [[one for arm, passes in arms.items() for one in rows_of(arm, passes, 2)] for arms in (old, new)]
    return stored_run(tmp_path / "old", rows[0]), stored_run(tmp_path / "new", rows[1], errors, **plan)


def exit_code(old, new, **options):
    try:
        compare.command(old.location, new.location, **options)
    except typer.Exit as ending:
        return ending.exit_code
    return 0


def test_an_edited_and_reused_run_says_what_changed_and_fails_the_gate(tmp_path, model):
    old = run(quiz_sweep(tmp_path, model, {"prod": "100", "cheap": "40"}), tmp_path / "old")
    edits = {"suite.first": "reworded", "suite.size": 26}
    sweep = quiz_sweep(tmp_path, model, {"renamed": "40", "prod": "0"})
    new = run(sweep, tmp_path / "new", reuse=old.location, overrides=edits)

    result = cli("compare", old.location, new.location, "--fail-on", "worse", "-f", "json")
    assert result.returncode == 4 and "prod on quiz is worse: -1.000" in result.stderr
    data = json.loads(result.stdout)
    pairs = [(one["arm"], one["baseline"], one["tasks"], one["verdict"]) for one in data["comparisons"]]
    assert pairs == [("renamed", "old/cheap", 24, "indistinguishable"), ("prod", "old/prod", 24, "worse")]
    renamed, prod = data["changes"]
    assert (renamed["settings"], prod["settings"]) == (None, "agent.model was '100' and is now '0'")
    assert (list(prod["edited_tasks"]), sorted(prod["added_tasks"])) == (["t0"], ["t24", "t25"])

    text = old.compare(new).render()
    assert "[REUSED]" in text and f"`rollmill run {new.location} --out {new.location}-fresh`" in text
    assert "of 1 task (t0), still paired by id" in text and "prod lost: t" in text and "and 14 more" in text


def test_a_rerun_changes_nothing_and_a_new_system_text_is_named(tmp_path, model):
    sweep = quiz_sweep(tmp_path, model, {"only": "50"})
    old, same = run(sweep, tmp_path / "old"), run(sweep, tmp_path / "same")
    assert old.compare(same).suites[0].warnings == ["Nothing changed in the suite, its tasks or the arms' settings."]
    assert exit_code(old, same, fail_on="worse") == 0
    (edits,) = old.compare(run(sweep, tmp_path / "new", overrides={"suite.system": "Be brief."})).changes
    assert "system" in edits.suite_parts and not edits.edited_tasks


def test_only_a_worse_arm_fails_and_only_when_asked(tmp_path):
    old, new = runs(tmp_path, {"a": GOOD, "b": BAD}, {"a": BAD, "b": BAD, "c": BAD})
    assert (exit_code(old, new), exit_code(old, new, fail_on="worse")) == (0, 4)
    assert exit_code(new, old, fail_on="worse", allow_missing=True) == 0
    found = old.compare(new).comparisons[0]
    assert (found.baseline_rate, found.arm_rate, found.lost) == pytest.approx((0.7, 0.1, 12))
    assert sorted(map(int, found.lost_tasks)) == [task for task in range(30) if task % 5 in (0, 3)]


@pytest.mark.parametrize(
    ("new", "options", "reason"),
    [
        ({"a": GOOD, "b": GOOD}, {"repeats": 3}, "is unfinished, with 120 of 180"),
        ({"a": GOOD, "b": GOOD[:-1]}, {"errors": [error("b", 29, 0)]}, "is unfinished"),
        ({"a": GOOD, "c": BAD}, {}, "c on shop may have replaced b on shop"),
        ({"a": [0], "b": [0]}, {}, "too few tasks"),
        ({"a": GOOD, "b": GOOD}, {"simulated": True}, "simulated in only one"),
    ],
)
def test_what_cannot_be_told_does_not_pass(tmp_path, new, options, reason):
    old, new = runs(tmp_path, {"a": GOOD, "b": GOOD}, new, **options)
    assert reason in old.compare(new).gate_failures[0]
    assert new.compare(old).gate_failures


@pytest.mark.parametrize(
    ("new", "lacks"),
    [
        ({"a": GOOD[:4], "b": GOOD[:4]}, "26 of the 30 tasks that old has for a, b on shop"),
        ({"a": GOOD[:26], "b": GOOD[:26]}, "4 of the 30 tasks"),
        ({"a": GOOD}, "b on shop"),
    ],
)
def test_a_run_that_lacks_tasks_or_arms_passes_only_on_purpose(tmp_path, new, lacks):
    old, new = runs(tmp_path, {"a": GOOD, "b": GOOD}, new)
    (reason,) = old.compare(new).gate_failures
    assert f"new lacks {lacks}" in reason and "--allow-missing" in reason
    assert exit_code(old, new, fail_on="worse", allow_missing=True) == exit_code(new, old, fail_on="worse") == 0


def test_a_few_tasks_may_be_retired(tmp_path):
    old, new = runs(tmp_path, {"a": GOOD}, {"a": GOOD[:27]})
    assert not old.compare(new).gate_failures


@pytest.mark.parametrize("tasks", [3, 5, 40])
def test_runs_that_tie_have_one_detectable_drop_which_lies_beyond_the_interval(tmp_path, tasks):
    rows = [one for passes in (1, 4, 7, 8) for one in rows_of(str(passes), [passes] * tasks, 8)]
    found = stored_run(tmp_path / "old", rows).compare(stored_run(tmp_path / "new", rows)).comparisons
    (detectable,) = {one.detectable for one in found}
    assert detectable > found[0].ci95[1]


@pytest.mark.parametrize("plan", [{"repeats": 8, "stopped_after": 1}, {}])
def test_runs_are_paired_on_the_repeats_that_both_have(tmp_path, plan):
    rows = rows_of("a", [1, 2, 0] * 10, 8)
    short = stored_run(tmp_path / "short", [one for one in rows if one.repeat < 1], **plan)
    full = stored_run(tmp_path / "full", rows)
    for report in (short.compare(full), full.compare(short), *[short.report(full)] * bool(plan)):
        assert [(one.delta, one.gained, one.lost) for one in report.comparisons] == [(0, 0, 0)]
    assert "on the 1 repeat that both runs have, of 8" in short.compare(full).render()


def test_one_table_can_be_picked_and_the_gate_still_holds(tmp_path, capsys):
    old, new = runs(tmp_path, {"a": GOOD}, {"a": BAD})
    assert exit_code(old, new, fail_on="worse", format="json", table="differences") == 4
    assert [(one["old"], one["new"]) for one in json.loads(capsys.readouterr().out)] == [(0.7, 0.1)]


def test_losing_every_task_does_not_pass_however_few_they_are(tmp_path):
    old, new = runs(tmp_path, {"a": [2] * 5}, {"a": [0] * 5})
    assert "lost all of its 5 tasks" in old.compare(new).gate_failures[0]
    assert not new.compare(old).gate_failures


def test_a_run_that_stopped_early_is_finished(tmp_path):
    old, new = runs(tmp_path, {"a": GOOD}, {"a": GOOD}, repeats=8)
    assert not old.compare(relabelled(new, {"a": {"stopped_after": 2}})).gate_failures


def test_all_suites_are_one_family(tmp_path):
    def on_suites(name, passes, suites):
        return stored_run(tmp_path / name, [one for suite in suites for one in rows_of("a", passes, 2, suite=suite)])

    slightly_worse = [1, 1, 1, 2, 0] * 3 + GOOD[15:]
    (alone,) = on_suites("1", GOOD, "x").compare(on_suites("2", slightly_worse, "x")).comparisons
    among = on_suites("3", GOOD, "xyz").compare(on_suites("4", slightly_worse, "xyz")).comparisons[0]
    assert among.p_adjusted == pytest.approx(3 * alone.p_adjusted) and among.detectable > alone.detectable


def test_runs_that_cannot_be_compared_are_refused(tmp_path):
    old, new = runs(tmp_path, {"a": GOOD, "b": GOOD}, {"c": GOOD, "d": GOOD})
    with pytest.raises(InputError, match="no arm of a suite in common: old has a on shop, b on shop; new has c"):
        old.compare(new)
    with pytest.raises(InputError, match="only sweeps"):
        old.compare(stored_run(tmp_path / "feed", rows_of("a", GOOD, 2), kind="feed"))


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_has_the_verdict(tmp_path, format):
    old, new = runs(tmp_path, {"a": GOOD, "b": GOOD}, {"a": BAD, "b": GOOD})
    assert "worse" in old.compare(new).render(format)


def test_the_gate_on_known_truths():
    """A slice of `python -m tests.perf.gate`, with room for its sampling error."""
    assert 0.65 < np.mean([gate(World.draw(seed), 4, 2, drop=True) for seed in range(120)]) < 0.93
    assert np.mean([gate(World.draw(seed), 4, 2, drop=True, certain=True) for seed in range(40)]) > 0.6
    assert np.mean([gate(World.draw(seed), 4, 2) for seed in range(120)]) < 0.08


def test_each_edited_task_is_named_with_its_own_parts():
    unchanged = {"suite_parts": [], "agent_code": False, "settings": None, "models": None}
    tasks = {
        "edited_tasks": {"a": ["prompt"], "b": ["grader"], "c": ["prompt"]},
        "added_tasks": [],
        "removed_tasks": [],
    }
    assert list(in_words([Edits(suite="s", arm="x", known=True, **unchanged, **tasks)])) == [
        "Changed: the prompt of 2 tasks (a, c), still paired by id.",
        "Changed: the grader of 1 task (b), still paired by id.",
    ]
