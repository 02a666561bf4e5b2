"""A stored draw counts only for the model and agent that made it, and no outcome chooses which draws are kept."""

import asyncio
import json
import random
import uuid

import pytest

import rollmill
from rollmill import FeedError, InputError, Suite, Task, call
from tests.orchestrator.runtime.test_second_draws import Gambler, suite
from tests.support.command import cli_here
from tests.support.counter import cli, serving
from tests.support.function_model import FunctionModel, rows, run, sweep_on, write
from tests.support.token_server import TokenServer, sweep_for

CHANGED_TOOL = "if not well: return 'careful'"
SAYS = (
    "from rollmill import Suite, Task\nsuite = Suite('s', tasks=[Task(f't{n}', 'Go.', says='right') for n in range(3)])"
)
AGENT = """
import pathlib, time
async def agent(trial, {options}):
    return (await trial.model.chat([{{"role": "system", "content": {system}}}, *trial.messages]))["content"]
"""


@pytest.fixture
def model():
    with serving(FunctionModel(lambda body: "right" if "careful" in str(body["messages"]) else "wrong")) as served:
        yield served


def agent(system, options=""):
    return AGENT.format(system=system, options=options)


def passes(result):
    return [arm.passes for arm in result.report().arms]


def test_an_unfinished_regrade_is_not_reused(tmp_path):
    with serving(Gambler(0)) as model:
        run(sweep := sweep_on(model, suite(tmp_path)), tmp_path / "old")
        suite(tmp_path, CHANGED_TOOL)
        assert cli("regrade", "old", "--out", "regraded", cwd=tmp_path).returncode == 3
        with pytest.raises(InputError, match=r"unfinished.*start from \S+old"):
            run(sweep, tmp_path / "new", reuse=tmp_path / "regraded")


def test_an_unfinished_reuse_needs_its_origin_and_a_finished_one_does_not(tmp_path):
    with serving(Gambler(1)) as model:
        run(sweep_on(model, suite(tmp_path / "a")), tmp_path / "old")
        sweep, model.outages = sweep_on(model, suite(tmp_path / "b", CHANGED_TOOL)), 1
        assert not run(sweep, tmp_path / "new", reuse=tmp_path / "old").complete
        with pytest.raises(InputError, match=r"unfinished.*start from \S+old"):
            run(sweep, tmp_path / "third", reuse=tmp_path / "new")
        moved, model.outages = (tmp_path / "old").rename(tmp_path / "moved"), 0
        with pytest.raises(InputError, match="--reuse NEW_PLACE"):
            run(sweep, tmp_path / "new")
        assert cli_here("run", "new", "--reuse", "moved", "--out", "new", cwd=tmp_path).returncode == 0
        assert model.draws[0] == 40
        moved.rename(tmp_path / "gone")
        for model.outages in (1, 0):
            grown = run(sweep | {"repeats": 2}, tmp_path / "new")
        assert grown.complete and grown.manifest.reused_from
        assert run(sweep, tmp_path / "third", reuse=tmp_path / "new").complete and model.draws[0] == 80


@pytest.mark.parametrize("failure", ["1 / 0", "os._exit(9)"])
@pytest.mark.parametrize("edited", ["agent.py", "prompt.txt"])
def test_ungraded_episodes_are_not_scored_as_an_edited_agents(tmp_path, model, failure, edited):
    grade = f"grade=lambda db, reply: reply != 'wrong' or os.path.exists('fixed') or {failure}"
    file = write(
        tmp_path,
        suite="import os\n" + SAYS.replace("says='right'", grade),
        agent=agent("'quick ' + pathlib.Path('prompt.txt').read_text()"),
    )
    (tmp_path / "prompt.txt").write_text("quick")
    (tmp_path / "sweep.json").write_text(json.dumps(sweep_on(model, file, agent={"strategy": "./agent.py"})))
    assert cli("run", "sweep.json", "--out", "run", cwd=tmp_path).returncode in (3, 9)
    (tmp_path / "fixed").touch()
    before = (tmp_path / edited).read_text()
    (tmp_path / edited).write_text(before.replace("quick", "careful"))
    refused = cli("resume", "run", cwd=tmp_path)
    assert (refused.returncode, "a request to the agent's model" in refused.stderr) == (2, True)
    (tmp_path / edited).write_text(before)
    assert cli("resume", "run", cwd=tmp_path).returncode == 0


def test_an_arm_that_never_replays_hides_no_edit_of_another(tmp_path, model):
    (prompt := tmp_path / "prompt.txt").write_text("quick")
    file = write(
        tmp_path, suite=SAYS, steady=agent(f"open({str(prompt)!r}).read()"), clock=agent("str(time.time_ns())")
    )
    sweep = sweep_on(model, file, matrix={"agent.strategy": ["./clock.py", "./steady.py"]}, directory=str(tmp_path))
    run(sweep, tmp_path / "run")
    prompt.write_text("careful")
    with pytest.raises(InputError, match="a request to the agent's model"):
        run(sweep | {"repeats": 2}, tmp_path / "run")


def test_another_model_under_the_same_served_name_gets_none_of_the_replies(tmp_path, model):
    def sweep(alias, server, **entry):
        return sweep_on(server, file, models={alias: {"name": "default", **entry}}, agent={"model": alias})

    file, out = write(tmp_path, suite=SAYS), tmp_path / "run"
    run(sweep("base", model), out)
    with serving(FunctionModel(lambda body: "right")) as other:
        for place, options in ((out, {}), (tmp_path / "new", {"reuse": out})):
            with pytest.raises(InputError, match="give each a `revision`"):
                run(sweep("tuned", other), place, **options)
        assert passes(run(sweep("tuned", other, revision="2"), tmp_path / "new", reuse=out)) == [3]
        other.requests.clear()
        assert run(sweep("renamed", model), out).complete and run(sweep("renamed", other), out).complete
        assert (len(model.requests), other.requests) == (3, [])


@pytest.mark.parametrize("replayable", [True, False])
@pytest.mark.parametrize("values", [[False, True], [None, True]])
def test_arms_keep_their_rows_when_an_options_default_changes(tmp_path, model, replayable, values):
    def sweep(name, options):
        text = SAYS.replace("'s',", f"'s', replayable={replayable},")
        file = write(tmp_path / name, suite=text, agent=agent("'careful' if plan else 'quick'", options))
        keys = {"agent": {"strategy": "./agent.py"}, "matrix": {"agent.options.plan": values}}
        return sweep_on(model, file, directory=str(tmp_path / name), **keys)

    for step, options in enumerate([f"plan={values[0]}", "plan=True", "plan=True, new=3"]):
        assert passes(run(sweep(str(step), options), tmp_path / "run", accept_changes=True)) == [0, 3]
    assert len(model.requests) == 6


@pytest.mark.parametrize("workers", [0, 1])
def test_a_grader_that_ends_the_process_earns_no_second_draw(tmp_path, workers):
    file = suite(tmp_path, grader="os._exit(9)", tasks=1, options="replayable=False")
    with serving(Gambler(2)) as model:
        (tmp_path / "sweep.json").write_text(json.dumps(sweep_on(model, file, run={"workers": workers})))
        codes = [cli("run", "sweep.json", "--out", "run", cwd=tmp_path).returncode for _ in range(2)]
    assert (codes[-1], model.draws[0]) == (3, 1)


async def test_a_trial_that_is_interrupted_in_its_grader_restarts(tmp_path, model):
    grading = asyncio.Event()

    async def grade(db):
        if not grading.is_set():
            grading.set()
            await asyncio.sleep(60)
        return True

    sweep = sweep_on(model, Suite("s", tasks=[Task("t", "Go.", grade=grade)], replayable=False))
    running = asyncio.create_task(rollmill.run_async(sweep, out=tmp_path, quiet=True))
    await grading.wait()
    running.cancel()
    await asyncio.wait([running])
    assert [row["restarts"] for row in rows(await rollmill.run_async(sweep, out=tmp_path, quiet=True))] == [1]


def feed_on(server, out, result=lambda: "ok", **options):
    def pick(db, n: int):
        db["n"] = n
        return result()

    tasks = [Task("t", "t", solution=[call("pick", n=1)])]
    sweep = sweep_for(server, suites=[Suite("s", state={"n": -1}, tools=[pick], tasks=tasks)])
    for endpoint in sweep["endpoints"].values():
        endpoint["max_attempts"] = 1
    return rollmill.Feed(sweep, out=out, group_size=2, drop_flat=False, overrides={"run.concurrency": 16}, **options)


@pytest.mark.parametrize("status", [400, 500])
@pytest.mark.parametrize("result", [lambda: "ok", lambda: uuid.uuid4().hex])
def test_a_feed_whose_wrong_actions_break_the_endpoint_stops(tmp_path, status, result):
    with serving(TokenServer()) as server:
        chance = random.Random(3)
        server.choose = lambda body: chance.randrange(2)
        server.alter = lambda body, chunk: status if '"n": 0' in str(body["messages"]) else None
        with feed_on(server, tmp_path, result) as feed, pytest.raises(FeedError, match="no fair sample"):
            for _ in range(150):
                next(feed)


def test_an_outage_does_not_make_a_feed_an_unfair_sample(tmp_path):
    with serving(TokenServer()) as server:
        server.alter = lambda body, chunk: 503 if any(body is one for one in server.requests[40:70]) else None
        with feed_on(server, tmp_path, retries=0) as feed:
            for _ in range(40):
                next(feed)
    assert feed.stats.dropped["error"] > 3
