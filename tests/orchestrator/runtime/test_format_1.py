"""Runs that an earlier release wrote open whole and go on. Only the public API and the commands are used."""

import json
import shutil
import warnings
from pathlib import Path

import pytest

import rollmill
from tests.support.command import cli_here
from tests.support.counter import cli, serving
from tests.support.format_1 import OUTCOME, STORED, RefundModel, digest, errors_of, key_of, rows_of
from tests.support.token_server import TokenServer, task_of

FIXTURES = Path(__file__).parents[2] / "fixtures" / "format-1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
RUNS = ["finished", "interrupted", "feed", "imported", "regraded"]
CALLS_A_TRIAL = 7
"""Three of the agent, three of the user and one of the judge."""


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "copy"))


@pytest.fixture
def model():
    with serving(RefundModel()) as served:
        yield served


def output_of(*arguments):
    result = (cli if "finished" in arguments else cli_here)(*arguments)  # one run shows that a new process is enough
    assert result.returncode == 0, result.stderr
    return result.stdout


def at(model):
    return "--set", f"endpoints.local.base_url={model.url}"


def uninterrupted(repeats):
    return {key: row for key, row in EXPECTED["uninterrupted"].items() if int(key.rpartition("/")[2]) < repeats}


def assert_keeps_its_rows(run):
    assert rows_of(run, STORED).items() >= EXPECTED[run]["rows"].items()
    assert errors_of(run) == EXPECTED[run]["errors"]


@pytest.mark.parametrize("run", RUNS)
def test_a_run_opens_whole(run):
    rows, errors, status = (EXPECTED[run][part] for part in ("rows", "errors", "status"))
    assert rows_of(run, STORED) == rows and errors_of(run) == errors

    for arm in (arms := json.loads(output_of("report", run, "--format", "json"))["arms"]):
        passed = [row["passed"] for key, row in rows.items() if key.startswith(f"{arm['arm']}/")]
        assert (arm["scored"], arm["passes"], arm["errors"]) == (len(passed), sum(passed), status[arm["arm"]][1])
    assert {arm["arm"] for arm in arms} == status.keys()

    arms = json.loads(output_of("status", run, "--format", "json"))["arms"]
    assert {arm["arm"]: [arm["done"], arm["failed"], arm["left"]] for arm in arms} == status

    row = rollmill.open(run).trials.to_table().to_pylist()[0]
    assert json.loads(row["messages"])[-1]["content"] in output_of("show", run, row["trial_id"])
    for _, trial_id, _, error in errors:
        assert error in output_of("show", run, trial_id)

    exported = [json.loads(line) for line in output_of("export", run, "--to", "jsonl").splitlines()]
    rewards = [(row["trial_id"], row["reward"]) for row in rows.values()] + [(error[1], None) for error in errors]
    assert sorted((line["trial_id"], line["reward"]) for line in exported) == sorted(rewards)


def test_an_interrupted_run_resumes_without_repeating_a_call(model):
    output_of("resume", "interrupted", *at(model))
    before = EXPECTED["answered_before_the_kill"]
    assert not set(model.answered) & set(before)
    assert len(before) + len(model.answered) == 12 * CALLS_A_TRIAL
    assert rows_of("interrupted", OUTCOME) == uninterrupted(repeats=2)
    assert_keeps_its_rows("interrupted")


def test_a_trial_whose_grader_failed_is_graded_without_being_played_again(model):
    output_of("resume", "finished", *at(model))
    assert [call.split("/")[:2] for call in model.answered] == [["judge", "o1"]]
    assert rows_of("finished", OUTCOME) == uninterrupted(repeats=2)
    assert_keeps_its_rows("finished")


@pytest.mark.parametrize(("run", "calls_left"), [("finished", 1), ("interrupted", 20)])
def test_a_run_grows_by_a_repeat(model, run, calls_left):
    with warnings.catch_warnings(action="error", category=rollmill.IncompleteRunWarning):
        rollmill.run("refunds.yaml", out=run, overrides={"repeats": 3, "endpoints.local.base_url": model.url})
    assert len(model.answered) == calls_left + 6 * CALLS_A_TRIAL
    assert rows_of(run, OUTCOME) == uninterrupted(repeats=3)
    assert_keeps_its_rows(run)


@pytest.mark.parametrize(
    ("run", "file", "old", "new"),
    [
        ("finished", "refunds.py", "You refund orders.", "You refuse."),
        ("finished", "refunds.py", '"refunded"', '"cancelled"'),
        ("interrupted", "refunds.yaml", "agent.strategy: react", "agent.strategy: act"),
    ],
)
def test_a_changed_suite_or_arm_is_still_refused(model, run, file, old, new):
    Path(file).write_text(Path(file).read_text().replace(old, new))
    result = cli_here("run", "refunds.yaml", "--out", run, *at(model))
    assert result.returncode == 2 and not model.answered, result.stderr
    assert rows_of(run, STORED) == EXPECTED[run]["rows"]


def test_judged_verdicts_are_kept_and_the_report_says_so(model):
    assert "stored no judge's replies" in " ".join(output_of("resume", "interrupted", *at(model)).split())
    assert_keeps_its_rows("interrupted")


@pytest.mark.parametrize("run", ["finished", "regraded"])
def test_a_run_is_reused_for_the_price_of_its_judge(model, run):
    output_of("run", "refunds.yaml", "--reuse", run, "--out", "again", *at(model))
    assert {call.split("/")[0] for call in model.answered} == {"judge"}
    assert rows_of("again", OUTCOME) == uninterrupted(repeats=2)


@pytest.mark.parametrize("run", ["finished", "regraded"])
def test_a_run_regrades_by_calling_only_the_judge(model, run):
    output_of("regrade", run, "--out", "again", "--sweep", "stricter.yaml", *at(model))
    assert {call.partition("/")[0] for call in model.answered} <= {"judge"}
    expected = {key: {name: row[name] for name in OUTCOME} for key, row in EXPECTED["regraded"]["rows"].items()}
    assert rows_of("again", OUTCOME) == expected != uninterrupted(repeats=2)
    assert len(expected) == 12 and not errors_of("again")
    assert rows_of(run, STORED) == EXPECTED[run]["rows"]


def test_a_complete_regrade_has_nothing_left_to_do(model):
    output_of("resume", "regraded", *at(model))
    assert not model.answered and rows_of("regraded", STORED) == EXPECTED["regraded"]["rows"]


def test_an_import_exports_its_transcripts():
    exported = json.loads(output_of("export", "imported", "--to", "tau-bench"))
    original = json.loads(Path("m-airline.json").read_text())

    def gist(results):
        return sorted((each["task_id"], each["trial"], each["reward"], digest(each["traj"])) for each in results)

    assert gist(exported) == gist(original)


@pytest.mark.parametrize("state", [None, EXPECTED["feed_state"]], ids=["from its folder", "from a checkpoint"])
def test_a_feed_goes_on_where_it_stopped(state):
    with serving(TokenServer()) as server:
        options = {"group_size": 2, "drop_flat": False, "overrides": {"endpoints.local.base_url": server.url}}
        server.hold = lambda body: True  # so the first groups can only be those that were waiting
        with rollmill.Feed("picking.yaml", out="feed", state=state, **options) as feed:
            waiting = [next(feed) for _ in range(EXPECTED["feed_waiting"])]
            assert not {task_of(body) for body in server.requests} & {group.task_id for group in waiting}
            server.hold = lambda body: False
            seen = EXPECTED["feed_taken"] + [group.task_id for group in waiting]
            following = next(feed)

    assert len(set(seen)) == len(seen) and following.task_id not in seen
    groups = [*waiting, following]
    assert {group.policy_version for group in groups} == {3}
    assert all(any(trial.sequences[0].loss_mask) for group in groups for trial in group.trials)
    stored = rollmill.open("feed").trials.to_table().to_pylist()
    assert len({row["trial_id"] for row in stored}) == len({key_of(row) for row in stored}) == len(stored)
    assert {trial.trial_id for group in groups for trial in group.trials} <= {row["trial_id"] for row in stored}
    assert_keeps_its_rows("feed")
