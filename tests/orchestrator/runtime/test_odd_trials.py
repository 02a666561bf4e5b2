"""Whatever a trial's own code does, the run ends, and the other trials are scored."""

import asyncio
import json

import msgspec
import pytest
from aiohttp import web

import rollmill
from rollmill.sweep.load import load_sweep
from rollmill.sweep.planner import make_plan
from rollmill_workers.host.worker import Worker
from rollmill_workers.messages import Lease, Orders, Report
from tests.support.counter import STEPS, serving, write_sweep

pytestmark = pytest.mark.filterwarnings("ignore::rollmill.api.IncompleteRunWarning")

SUITE = '''
import asyncio
from rollmill import Suite, Task, call
from rollmill_envs.protocol import Observation

async def fail():
    await asyncio.sleep(0)
    raise ConnectionError("down")

async def add(db, task: str, amount: int):
    """Misbehave as the task says."""
    if task == "solution hangs":
        await asyncio.Event().wait()
    if task == "task group":
        async with asyncio.TaskGroup() as group:
            group.create_task(fail())
    if task == "cancels itself":
        asyncio.current_task().cancel()
        await asyncio.sleep(0)
    if task == "odd ending":
        return Observation("bye", stop=7)
    return {"odd value": {1j: object()}, "broken text": "\\ud800"}.get(task, "fine")

async def grade(db, task):
    if task.id == "grader hangs":
        await asyncio.Event().wait()
    return True

names = ["plain", "grader hangs", "task group", "cancels itself", "odd ending", "odd value", "broken text"]
tasks = [Task(id=name, prompt=name, grade=grade) for name in names]
tasks.append(Task(id="solution hangs", prompt="?", solution=[call("add", task="solution hangs", amount=1)]))
suite = Suite("odd", tools=[add], tasks=tasks)
'''


async def test_trials_that_hang_or_end_oddly_become_errors(tmp_path, model):
    model.latency = 0.6  # each model call outlasts the limit, and that is no stall
    sweep = write_sweep(tmp_path, model, run={"tool_timeout": 0.5})
    (tmp_path / "counter.py").write_text(SUITE)
    result = await asyncio.wait_for(rollmill.run_async(sweep, out=tmp_path / "run", quiet=True), 120)
    errors = {row["task_id"]: row for row in result.errors.to_table().to_pylist()}
    scored = result.trials.to_table()["task_id"].to_pylist()
    assert {"plain", "broken text"} <= set(scored) and len(scored) + len(errors) == 8
    assert {"task group", "cancels itself", "odd ending"} <= set(errors)
    assert "reset took over 0.5 s" in errors["solution hangs"]["error"]
    assert (errors["grader hangs"]["kind"], errors["grader hangs"]["stop_reason"]) == ("grader", "finished")


async def test_a_reset_that_queues_for_something_outside_is_no_stall(tmp_path, model):
    sweep = write_sweep(tmp_path, model, tasks=1, options="replayable=False", run={"tool_timeout": 0.2})
    queueing = """
import asyncio
from rollmill_envs.running.environment import TableEnvironment
class Queueing(TableEnvironment):
    async def reset(self):
        await asyncio.sleep(1.5)
        return await super().reset()
suite.open = lambda task_id, trial: Queueing(suite._prepared(task_id), trial)
"""
    with (tmp_path / "counter.py").open("a") as file:
        file.write(queueing)
    assert (await rollmill.run_async(sweep, out=tmp_path / "run", quiet=True)).complete


def test_a_judges_useless_reply_is_asked_for_again_on_resume(tmp_path, model):
    sweep = write_sweep(tmp_path, model, tasks=1, options="grade=judged")
    judged = "async def judged(db, judge):\n    return await judge.ask('Good?')\n"
    (suite := tmp_path / "counter.py").write_text(judged + suite.read_text())
    judge = Judge()
    with serving(judge):
        overrides = {"endpoints.court.base_url": judge.url, "judge.model": "j"}
        overrides["models"] = {"m": {"endpoint": "local"}, "j": {"endpoint": "court"}}
        complete = [rollmill.run(sweep, out=tmp_path / "run", overrides=overrides, quiet=True).complete for _ in "12"]
    assert (complete, model.total) == ([False, True], STEPS)


class Judge:
    def __init__(self):
        self.replies = iter([*["Perhaps."] * 3, "Yes."])

    async def complete(self, request):
        chunk = {"choices": [{"index": 0, "delta": {"content": next(self.replies)}, "finish_reason": "stop"}]}
        return web.Response(text=f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n", content_type="text/event-stream")


def test_a_key_that_a_tool_repeats_is_not_stored(tmp_path, model, monkeypatch):
    monkeypatch.setenv("KEY", key := "marker-0123456789abcdef")
    tool = "db['totals']['all']['key'] = os.environ['KEY']"
    sweep = write_sweep(tmp_path, model, tasks=1, tool=tool, endpoint={"api_key_env": "KEY"})
    stored = str(rollmill.run(sweep, out=tmp_path / "run", quiet=True).trials.to_table().to_pylist())
    assert "[hidden:KEY]" in stored and key not in stored


async def test_a_trial_that_is_cancelled_before_it_begins_is_reported(tmp_path, model):
    worker = Worker(make_plan(load_sweep(write_sweep(tmp_path, model))).job)
    lease = Lease("a" * 32, 0, "t0", "", 0, 0)
    answer = await worker.exchange(msgspec.msgpack.encode(Orders([lease], cancel=[lease.trial_id])))
    await worker.close()
    assert [error.kind for error in msgspec.msgpack.decode(answer, type=Report).errors] == ["cancelled"]
