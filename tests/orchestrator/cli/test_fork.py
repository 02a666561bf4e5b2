"""Forks of real trials, through HTTP and Parquet."""

import json
from random import Random

import pytest
import yaml

import rollmill
from rollmill.viewer.data.snapshot import SnapshotCache
from tests.perf.bisection import measure
from tests.support.counter import serving
from tests.support.function_model import FunctionModel, outage, rows, run, sweep_on, turn, write

SUITE = '''
from rollmill import Suite, Task

def step(db, good: bool, note: str) -> str:
    """Take a step."""
    db["walk"]["me"]["lost"] |= not good
    return f"Step {db.rng.random()}"

def grade(db):
    return not db["walk"]["me"]["lost"]

state = {"walk": {"me": {"lost": False}}}
suite = Suite("walk", state=state, tools=[step], tasks=[Task(id, "Walk.", grade=grade) for id in "ab"])
'''


def walker(replies, fatal=None, passes=1.0):
    """Each reply shows its request's seed. Besides a planted mistake, the last step may go wrong."""

    def answer(body):
        if turn(body) >= replies - 1:
            return f"Done {body['seed']}"
        slips = turn(body) == replies - 2 and Random(body["seed"]).random() >= passes
        return [("step", {"good": turn(body) + 1 != fatal and not slips, "note": f"{body['model']} {body['seed']}"})]

    return answer


@pytest.fixture
def model():
    with serving(FunctionModel(None)) as served:
        yield served


@pytest.fixture
def parent(model, tmp_path):
    """Runs a sweep, and gives its last row. Forks then get a model that does not make the planted mistake."""

    def make(replies=5, fatal=3, passes=1.0, suite=SUITE, answer=None, **keys):
        model.answer = answer or walker(replies, fatal)
        (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(sweep_on(model, write(tmp_path, walk=suite), **keys)))
        row = rows(run(tmp_path / "sweep.yaml", tmp_path / "old"))[-1]
        model.answer, model.requests = answer or walker(replies, None, passes), []
        return row

    return make


def said(row):
    return [message for message in json.loads(row["messages"]) if message["role"] != "system"]


def forks(out="new"):
    return rows(rollmill.open(out))


def test_forks_keep_the_start_exactly_and_draw_the_rest_with_seeds_of_their_own(cli, parent, model):
    old = parent(repeats=2)
    before = rollmill.open("old").report().to_dict()
    for at in (2, 3):
        assert cli("fork", "old", old["trial_id"][:8], "--at", at, "--repeats", 4, "--out", f"at{at}").code == 0
        assert [said(row)[: 1 + 2 * at] for row in forks(f"at{at}")] == [said(old)[: 1 + 2 * at]] * 4
        assert [row["passed"] for row in forks(f"at{at}")] == [at == 2] * 4
    seeds = [body["seed"] for body in model.requests]
    assert len(set(seeds)) == len(seeds) == 4 * 3 + 4 * 2
    assert not any(str(seed) in old["messages"] for seed in seeds)
    assert rollmill.open("old").report().to_dict() == before

    together = rollmill.open("old").report(rollmill.open("at2"), rollmill.open("at3"))
    assert together.to_dict()["arms"][0] == before["arms"][0] and not together.comparisons
    assert [arm.forked_from for arm in together.arms] == [None, old["trial_id"], old["trial_id"]]
    assert together.arms[1].ci95 == pytest.approx((0.025 ** (1 / 4), 1))
    assert (SnapshotCache(["old", "at2"]).current().index.line >= 0).all()
    text = cli("report", "at2").out
    assert "[FORKS]" in text and f"its trial {old['trial_id'][:12]}" in " ".join(text.split())


@pytest.mark.parametrize(
    "arms",
    [
        {"matrix": {"agent.model": ["m", "n"], "agent.temperature": [0.1, 0.2]}},
        {"arms": {"x": {"agent.model": "m"}, "y": {"agent.model": "n", "agent.temperature": 0.2}}},
    ],
)
def test_another_model_and_prompt_go_on_from_the_parents_replies_in_its_arm(cli, parent, model, arms):
    old = parent(**arms)
    changes = "--set", "agent.model=other", "--set", "agent.system=Take care."
    code, out, _ = cli("fork", "old", old["trial_id"], "--at", 2, "--repeats", 1, "--out", "new", *changes)
    assert code == 0 and "is now 'other'" in " ".join(out.split())
    assert said(forks()[0])[:5] == said(old)[:5]
    sent = [(body["model"], body["messages"][0]["content"], body["temperature"]) for body in model.requests]
    assert sent == [("other", "Take care.", 0.2)] * 3


def test_a_simulated_user_is_kept_with_its_model(cli, parent, model):
    suite = 'from rollmill import Suite, Task\nsuite = Suite("s", tasks=[Task("t", user="Chat.", says=["never"])])'
    old = parent(suite=suite, answer=lambda body: f"{body['model']} {body['seed']}", agent={"max_steps": 3})
    code, *_ = cli("fork", "old", old["trial_id"], "--at", 1, "--repeats", 1, "--out", "new", "--set", "agent.model=b")
    new = said(forks()[0])
    assert code == 0 and new[:3] == said(old)[:3]
    assert [message["content"][0] for message in new[3:6]] == ["b", "m", "b"] and new[4] != said(old)[4]


@pytest.mark.parametrize("changes", [(), ("--set", "agent.temperature=0.5")])
def test_an_agent_with_concurrent_calls_is_forked(cli, parent, model, changes):
    agent = {"strategy": "tests.support.concurrent_agent", "models": {"critic": "c"}}
    old = parent(agent=agent)
    assert cli("fork", "old", old["trial_id"], "--at", 2, "--repeats", 2, "--out", "new", *changes).code == 0
    assert [(row["passed"], said(row)[:5]) for row in forks()] == [(True, said(old)[:5])] * 2
    assert sum(body["model"] == "m" for body in model.requests) == 2 * 3


def test_a_fork_resumes_without_a_second_draw_grows_and_can_itself_be_forked(cli, parent, model):
    old, answer = parent(), model.answer
    model.answer = lambda body: outage() if turn(body) == 3 else answer(body)
    fork = "fork", "old", old["trial_id"], "--at", 1, "--out", "new", "--set", "agent.model=other"
    assert cli(*fork, "--repeats", 2).code == 3
    model.answer, model.requests = answer, []
    assert cli("resume", "new").code == 0
    assert sorted(map(turn, model.requests)) == [3, 3, 4, 4]
    assert cli(*fork, "--repeats", 3).code == 0
    assert [(row["restarts"], said(row)[:3]) for row in forks()] == [(0, said(old)[:3])] * 3
    assert cli("fork", "new", forks()[2]["trial_id"], "--at", 3, "--repeats", 1, "--out", "again").code == 0
    assert said(forks("again")[0])[:7] == said(forks()[2])[:7]


def test_a_kept_reply_that_holds_a_key_replays_and_the_key_is_stored_nowhere(cli, parent, monkeypatch, tmp_path):
    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-fork0123456789abcdefgh")
    labelled = 'grade=grade, metadata={"k": __import__("os").environ["OPENAI_API_KEY"]}'
    suite = SUITE.replace("Step {", "Step {note} {").replace("grade=grade", labelled)
    old = parent(suite=suite, answer=lambda body: "Done" if turn(body) else [("step", {"good": True, "note": key})])
    assert cli("fork", "old", old["trial_id"], "--at", 1, "--repeats", 1, "--out", "new").code == 0
    assert cli("resume", "new").code == 0
    assert key not in repr([old, forks(), [path.read_text() for path in tmp_path.glob("*/*.json")]])


def test_a_start_that_no_longer_replays_gets_no_score_and_calls_no_model(cli, parent, model):
    old = parent(suite=SUITE.replace("db.rng.random()", "__import__('uuid').uuid4()"))
    code, _, err = cli("fork", "old", old["trial_id"], "--at", 2, "--out", "new")
    assert (code, forks(), model.requests) == (3, [], []) and "do not replay" in err
    assert "The last step that does is --at 0." in err and "rollmill resume" not in err


def test_bad_input_is_named(cli, parent):
    fork = "fork", "old", parent(fatal=None)["trial_id"]
    assert cli(*fork, "--at", 5, "--repeats", 1, "--out", "new").code == 0
    for arguments, cause in [
        (("--out", "x"), "either --at"),
        (("--at", 6, "--out", "x"), "0 to 5"),
        (("--bisect", "--out", "x"), "passed"),
        (("--at", 1, "--out", "old"), "another --out"),
        (("--at", 1, "--out", "new"), "another trial or step"),
        (("--at", 5, "--out", "new", "--set", "agent.model=b"), "agent.model was"),
        (("--at", 1, "--out", "x", "--set", "matrix.agent.model=[a, b]"), "one arm"),
    ]:
        code, _, err = cli(*fork, *arguments)
        assert code == 2 and cause in err, err


@pytest.mark.parametrize(("replies", "fatal"), [(5, 1), (40, 23)])
def test_bisect_names_the_planted_reply_and_its_cost(cli, parent, model, replies, fatal):
    old = parent(replies, fatal, passes=0.8, agent={"max_steps": 40})
    search = "fork", "old", old["trial_id"], "--bisect", "--out", "new"
    code, out, _ = cli(*search, "--format", "json")
    found = json.loads(out)
    assert (code, found["step"], found["calls"]) == (0, fatal, len(model.requests))
    assert found["confidence"] >= 0.95 and '"good": false' in found["reply"]
    assert rollmill.open("new").complete
    assert f"Reply {fatal} of {replies} lost" in cli(*search).out and len(model.requests) == found["calls"]


def test_an_error_stops_a_search_and_is_not_taken_for_a_failure(cli, parent, model):
    old, answer = parent(6, 4), model.answer
    model.answer = lambda body: outage() if len(model.requests) > 6 else answer(body)
    code, out, _ = cli("fork", "old", old["trial_id"], "--bisect", "--out", "new", "--format", "json")
    assert (code, out) == (3, "") and "unfinished" in cli("report", "new").out
    model.answer = answer
    assert "Reply 4 of 6 lost" in cli("resume", "new").out


def test_no_reply_is_blamed_when_no_fork_passes(cli, parent):
    old = parent(3, 1, passes=0.0)
    code, out, _ = cli("fork", "old", old["trial_id"], "--bisect", "--repeats", 2, "--out", "new", "-f", "json")
    assert (code, json.loads(out)["step"]) == (0, None) and "No fork passed" in cli("report", "new").out


def test_the_search_finds_nine_in_ten_for_a_quarter_of_four_forks_at_every_step():
    found = measure(100)
    assert found.right >= 0.9 and found.calls <= 4 * found.calls_of_every_step / 4


def test_no_reply_is_blamed_when_the_trial_itself_would_now_pass(cli, parent, tmp_path, model):
    old = parent(5, None, suite=SUITE.replace("return not db", "return db"))
    (path,) = tmp_path.glob("walk*.py")
    path.write_text(SUITE)
    code, out, _ = cli("fork", "old", old["trial_id"], "--bisect", "--out", "new", "-f", "json")
    assert (code, json.loads(out)["step"], model.requests) == (0, None, [])
    assert "keeps every reply" in " ".join(cli("report", "new").out.split())


def test_a_model_that_seldom_passes_gets_few_replies_blamed_wrongly():
    assert measure(400, before=0.25).wrong < 0.07
