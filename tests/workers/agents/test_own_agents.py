"""An agent function, through real runs against a model that answers by rule."""

import asyncio
import json
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from aiohttp import web

import rollmill
from rollmill import ContextOverflow, InputError, Rules, Suite, Task, call
from rollmill_workers.trial.events import ModelCall, request_at, split_record, unpack
from tests.support import loop_agent
from tests.support.counter import cli, serving
from tests.support.function_model import FunctionModel, after, outage, rows, run, sweep_on, turn, write
from tests.support.token_server import TokenServer

EXAMPLES = Path(__file__).parents[3] / "examples/agents"
REFUND = [("refund", {"order_id": "o1"})]
ASK = [{"role": "user", "content": "side"}]


def refund(db, order_id: str) -> str:
    """Refund an order."""
    db["orders"][order_id]["refunds"] += 1
    return "refunded"


def shop(rules=None, defaults=None, **task):
    task = task or {"solution": [call("refund", order_id="o1")]}
    state = {"orders": {"o1": {"refunds": 0}}}
    suite = Suite(
        "shop", system="Help.", state=state, tools=[refund], tasks=[Task("t", "Go.", **task)], defaults=defaults
    )
    if rules:
        object.__setattr__(suite.info, "rules", rules)
    return suite


def solving(body):
    if not body.get("tools"):
        return "The answer is 42."
    return "Done." if body["messages"][-1]["role"] == "tool" else REFUND


@pytest.fixture
def play(tmp_path):
    with ExitStack() as stack:

        def play(agent, answer=solving, suite=None, keys=None, **settings):
            model = stack.enter_context(serving(FunctionModel(answer)))
            sweep = sweep_on(model, suite or shop(), agent={"strategy": agent, **settings}, **keys or {})
            result = run(sweep, tmp_path / str(len(list(tmp_path.iterdir()))))
            return [*rows(result), *rows(result, "errors")][0], model.requests

        yield play


def roles(row):
    return [message["role"] for message in json.loads(row["messages"])]


def test_the_manuals_loop_sends_and_stores_what_the_built_in_agent_does(play):
    own, own_requests = play(loop_agent.agent)
    built_in, requests = play("tool-calling")
    assert (own_requests, own["messages"], own["passed"]) == (requests, built_in["messages"], True)


def test_side_calls_are_paid_for_and_are_neither_steps_nor_speech(play):
    async def agent(trial):
        await asyncio.gather(trial.models["critic"].chat(ASK), trial.model.chat(ASK))
        return "I do not know."

    row, requests = play(agent, suite=shop(says=["42"]), models={"critic": {"model": "c", "temperature": 0.5}})
    assert (row["passed"], row["steps"], row["input_tokens"], row["stop_reason"]) == (False, 1, 200, "finished")
    assert roles(row) == ["system", "user", "assistant"]
    assert {(body["model"], body.get("temperature")) for body in requests} == {("c", 0.5), ("m", None)}


def test_a_call_that_the_agent_holds_back_is_not_in_the_transcript(play):
    async def agent(trial):
        reply = await trial.model.chat(trial.messages, tools=trial.tools)
        await trial.call(reply["tool_calls"][1])

    row, _ = play(agent, lambda body: [("wipe", {}), *REFUND])
    assert (row["passed"], "wipe" in row["messages"], row["tool_calls"]) == (True, False, 1)


def test_edits_in_place_reach_the_model_and_leave_the_transcript_alone(play):
    async def agent(trial):
        messages = trial.messages
        messages.append(reply := await trial.model.chat(messages, tools=trial.tools))
        messages.append(await trial.call(reply["tool_calls"][0]))
        await trial.model.chat(messages)
        messages[-1]["content"] = "cut"
        reply["tool_calls"][0]["function"]["arguments"] = "{}"
        await trial.model.chat(messages)

    row, requests = play(agent)
    assert requests[2]["messages"][-1]["content"] == "cut"
    assert requests[2]["messages"][-2]["tool_calls"][0]["function"]["arguments"] == "{}"
    assert "refunded" in row["messages"] and "o1" in row["messages"] and "cut" not in row["messages"]


def test_the_record_holds_a_shared_prefix_once(play):
    async def agent(trial, steps: int):
        messages = [{"role": "user", "content": "x" * 5000}]
        for step in range(steps):
            messages += [await trial.model.chat(messages), {"role": "user", "content": str(step)}]

    short, long = (play(agent, options={"steps": steps}, max_steps=100)[0] for steps in (10, 80))
    assert len(long["record"]) - 5000 < 9 * (len(short["record"]) - 5000) and len(short["record"]) < 10_000
    events = unpack(split_record(long["record"]))
    last = max(at for at, event in enumerate(events) if isinstance(event, ModelCall))
    assert len(request_at(events, last)[1]) == 159


def test_the_same_request_gets_seeds_of_its_own_that_are_the_same_in_every_run(play):
    async def agent(trial):
        await asyncio.gather(*(trial.model.chat(ASK) for _ in range(4)))
        await trial.model.chat(ASK)

    first, second = (sorted(body["seed"] for body in play(agent)[1]) for _ in range(2))
    assert first == second and len(set(first)) == 5


@pytest.mark.parametrize(("arm", "sent"), [({}, 0.9), ({"temperature": 0.2}, 0.2), ({"omit": ["temperature"]}, None)])
def test_sampling_keywords_go_over_the_suites_default_and_under_the_arm(play, arm, sent):
    async def agent(trial):
        await trial.model.chat(ASK, temperature=0.9, max_tokens=7)

    _, (body,) = play(agent, suite=shop(defaults={"agent": {"temperature": 0}}), **arm)
    assert (body.get("temperature"), body["max_tokens"]) == (sent, 7)


def test_max_steps_stops_an_agent_that_catches_everything(play):
    async def agent(trial):
        for _ in range(50):
            try:
                await trial.model.chat(ASK)
            except BaseException:
                await asyncio.sleep(0)

    row, requests = play(agent, max_steps=3)
    assert (row["stop_reason"], len(requests)) == ("max_steps", 3)


def test_nothing_runs_once_the_episode_is_over(play):
    async def agent(trial):
        assert await trial.respond("Done.") is None
        await trial.call({"name": "refund", "arguments": {"order_id": "o1"}})

    row, _ = play(agent)
    assert (row["passed"], row["tool_calls"], row["stop_reason"]) == (False, 0, "finished")


def test_a_benchmarks_rules_hold(play):
    row, _ = play(
        loop_agent.agent, lambda body: "Done." if turn(body) else REFUND * 2, shop(Rules(first_call_only=True))
    )
    assert (row["passed"], row["tool_calls"]) == (True, 1)
    row, _ = play(loop_agent.agent, lambda body: {"delta": {"content": "and so"}, "finish": "length"})
    assert (row["stop_reason"], roles(row)[-1]) == ("output_limit", "assistant")


def test_an_overflow_may_be_caught(play):
    overflow = {"error": {"code": "context_length_exceeded", "message": "too long"}}

    async def agent(trial, catches: bool):
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(trial.model.chat(ASK))
        except* ContextOverflow:
            if not catches:
                raise

    for catches, stop_reason in ((True, "finished"), (False, "context_overflow")):
        row, _ = play(agent, lambda body: web.json_response(overflow, status=400), options={"catches": catches})
        assert row["stop_reason"] == stop_reason


def test_an_outage_is_an_error_even_if_the_agent_catches_it(play):
    async def agent(trial):
        try:
            await trial.model.chat(ASK)
        except Exception:
            return "Never mind."

    assert play(agent, lambda body: outage())[0]["kind"] == "agent_endpoint"


@pytest.mark.parametrize("crash", [ValueError("a bug"), SystemExit("a bug"), asyncio.CancelledError("a bug")])
def test_a_crash_scores_0_whatever_the_state(play, crash):
    async def agent(trial):
        await trial.call({"name": "refund", "arguments": {"order_id": "o1"}})
        raise crash

    row, _ = play(agent)
    assert (row["reward"], row["stop_reason"], "a bug" in row["traceback"]) == (0, "agent_error", True)


@pytest.mark.parametrize("failure", [ModuleNotFoundError("numpy"), MemoryError(), ConnectionResetError()])
def test_what_is_not_the_agents_doing_is_an_error(play, failure):
    async def agent(trial):
        raise failure

    assert play(agent)[0]["kind"] == "agent"


def test_a_model_that_the_arm_lacks_and_an_agent_that_hangs_are_errors(play, hanging):
    async def asks(trial):
        await trial.models["critic"].chat(ASK)

    async def hangs(trial):
        hanging.set()
        await asyncio.Event().wait()

    assert "agent: {models: {critic: MODEL}}" in play(asks)[0]["error"]
    assert "own code took over" in play(hangs, keys={"run": {"tool_timeout": 0.2}})[0]["error"]


def test_trials_share_nothing_that_an_agent_can_change(play):
    async def agent(trial, seen: list[int]):
        assert (seen, len(trial.tools), trial.messages[1]["content"]) == ([], 1, "Go.")
        seen.append(1)
        trial.messages[1]["content"] = "changed"
        with pytest.raises(rollmill.InfrastructureError):
            trial.tools.pop()["function"]["name"] = "changed"
        return "42"

    row, _ = play(agent, suite=shop(says=["42"]), options={"seen": []}, keys={"repeats": 3, "run": {"concurrency": 1}})
    assert row["passed"]


def test_a_call_that_the_agent_gave_up_on_replays(tmp_path, monkeypatch):
    monkeypatch.setattr("rollmill_workers.models.first_call.ALONE_S", 0.01)

    async def agent(trial):
        slow = asyncio.ensure_future(trial.model.chat([{"role": "user", "content": "slow"}]))
        fast = asyncio.ensure_future(trial.model.chat(ASK))
        done, _ = await asyncio.wait([slow, fast], return_when=asyncio.FIRST_COMPLETED)
        slow.cancel()
        await asyncio.wait([slow])
        return done.pop().result()["content"]

    with serving(FunctionModel(lambda body: after(30 * ("slow" in str(body["messages"])), "42"))) as model:
        sweep = sweep_on(model, shop(says=["42"]), agent={"strategy": agent})
        run(sweep, tmp_path / "old")
        calls = len(model.requests)
        (row,) = rows(run(sweep, tmp_path / "new", reuse=tmp_path / "old"))
    assert (row["passed"], len(model.requests)) == (True, calls)


def test_an_option_multiplies_only_the_agents_that_have_it(tmp_path):
    own = write(tmp_path, agent=Path(loop_agent.__file__).read_text())
    with serving(FunctionModel(solving)) as model:
        matrix = {"agent.strategy": {"plain": "tool-calling", "own": own}, "agent.options.plan": [False, True]}
        report = run(sweep_on(model, shop(), matrix=matrix), tmp_path / "run").report()
    assert [(arm.arm, arm.pass_rate) for arm in report.arms] == [
        ("strategy=plain", 1),
        ("strategy=own,options.plan=false", 1),
        ("strategy=own,options.plan=true", 1),
    ]


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ("def agent(trial): pass", {}, "must be an `async def`"),
        ("async def main(trial): pass", {}, "must define `async def agent"),
        ("async def agent(): pass", {}, "must take the trial first"),
        ("async def agent(trial, plan=True): pass", {"options": {"plna": 1}}, "Did you mean 'plan'"),
        ("async def agent(trial, depth: int): pass", {}, "needs the option 'depth'"),
        ("async def agent(trial, depth: int): pass", {"options": {"depth": "deep"}}, "cannot take depth"),
        ("", {"strategy": "raect"}, "Did you mean 'react'"),
        ("", {"strategy": "react", "models": {"critic": "m"}}, "would change nothing"),
    ],
)
def test_a_faulty_agent_is_refused_before_any_call(tmp_path, source, settings, message):
    agent = {"model": "m", "strategy": write(tmp_path, agent=source), **settings}
    with pytest.raises(InputError, match=message):
        rollmill.run({"suites": [shop()], "agent": agent}, out=tmp_path / "run", simulate=True)


def test_the_examples_do_as_well_as_the_built_in_agent_on_the_simulated_model(tmp_path):
    options = ["--simulate", "--out", tmp_path / "run", "--set", "agent.options.most_tokens=1500", "--limit", 4]
    assert "Your own agent" in cli("run", EXAMPLES / "sweep.yaml", *options, "--dry-run").stdout
    result = cli("run", EXAMPLES / "sweep.yaml", *options)
    assert result.returncode == 0, result.stderr
    found = rows(rollmill.open(tmp_path / "run"))
    assert len(found) == 32 and {row["stop_reason"] for row in found} <= {"finished", "user_stop"}
    assert len({row["arm"] for row in found if row["passed"]}) == 4


def test_an_agent_from_a_notebook_runs_on_ray(tmp_path):
    notebook = {"__name__": "__main__"}
    exec("async def mine(trial):\n    return (await trial.model.chat(trial.messages))['content']", notebook)
    assert "mine" not in vars(sys.modules["__main__"])
    suite = write(tmp_path, suite="from rollmill import *\nsuite = Suite('s', tasks=[Task('t', 'Go.', says=['42'])])")
    with serving(FunctionModel(solving)) as model:
        sweep = sweep_on(model, suite, agent={"strategy": notebook["mine"]}, run={"workers": 1})
        assert [row["passed"] for row in rows(run(sweep, tmp_path / "run"))] == [True]
    assert "agent was a Python object" in cli("resume", tmp_path / "run").stderr


@pytest.mark.parametrize("workers", [0, 1])
def test_what_a_trial_logs_goes_to_the_run_under_its_id(tmp_path, workers):
    source = """
    import structlog
    async def agent(trial):
        structlog.get_logger().info("thinking", depth=2)
        raise ValueError("a bug")
    """
    (tmp_path / "sweep.json").write_text(
        json.dumps({"suites": ["starter"], "agent": {"model": "m", "strategy": write(tmp_path, agent=source)}})
    )
    options = ["--simulate", "--limit", 1, "--set", f"run.workers={workers}", "--out", tmp_path / "run"]
    assert "agent_error" in cli("run", tmp_path / "sweep.json", *options).stdout
    (row,), (log,) = rows(rollmill.open(tmp_path / "run")), (tmp_path / "run/logs").iterdir()
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    assert [(line["trial_id"], line["event"]) for line in lines] == [
        (row["trial_id"], "thinking"),
        (row["trial_id"], "the agent crashed"),
    ]


def test_a_feed_trains_on_the_arms_model_alone(tmp_path):
    async def agent(trial):
        advice = await trial.models["critic"].chat(ASK)
        drafts = await asyncio.gather(*(trial.model.chat([*trial.messages, advice, *ASK]) for _ in range(2)))
        return drafts[0]["content"]

    with serving(TokenServer()) as server:
        sweep = sweep_on(server, shop(says=["42"]), agent={"strategy": agent, "models": {"critic": "c"}})
        sweep["endpoints"]["e"]["server"] = "vllm"
        with rollmill.Feed(sweep, out=tmp_path, group_size=2, drop_flat=False) as feed:
            (trial, _) = next(feed).trials
    assert len(trial.turns) == len(trial.sequences) == 2
    assert sum(sum(one.loss_mask) for one in trial.sequences) == sum(turn.output_tokens for turn in trial.turns)
