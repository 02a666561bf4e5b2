import asyncio
import json
import signal
from contextlib import asynccontextmanager

import aiohttp
import pytest

import rollmill
from rollmill import Feed, Image, InputError, Suite, Task, call
from rollmill.cli.serve import _load, _sampler
from rollmill.feed.engine.planning import for_local_agent
from rollmill.serve.episodes import Episodes
from rollmill.serve.server import serve
from rollmill.sweep.load import load_sweep
from rollmill.sweep.planner import make_plan
from rollmill_tasks.loader import SuiteRef, load_suite
from rollmill_workers.models.turn import ToolCall, Turn, Usage
from tests.support.counter import start, until
from tests.support.pictures import data_url, picture
from tests.support.token_server import pick, suites_of, sweep_for

TOKEN = "0123456789abcdef"
SECRET = 271828


def broken(db):
    raise KeyError(f"expected {SECRET}")


def secretive():
    tasks = [Task("guess", "Pick.", solution=[call("pick", n=SECRET)]), Task("broken", "Pick.", grade=broken)]
    suite = Suite("secretive", system="Be brief.", state={"picks": {"last": {"n": 0}}}, tools=[pick], tasks=tasks)
    return {"suites": [{"use": suite}], "agent": {"max_steps": 3}, "run": {"concurrency": 2}}


@asynccontextmanager
async def client(sweep, feed=None, **options):
    async with serve(load_sweep(sweep), feed, **options) as url, aiohttp.ClientSession(f"{url}/") as session:
        yield session


async def post(session, path, status=200, **body):
    async with session.post(f"feed/{path}", json=body) as response:
        assert response.status == status, await response.text()
        return await response.json()


async def next_ids(session, count):
    return [group["group_id"] for group in (await post(session, "next", count=count))["groups"]]


async def say(socket, kind, **data):
    await socket.send_json({"type": kind, "data": data})
    return (await socket.receive_json())["data"]


async def test_the_observation_that_ends_an_episode_holds_its_image():
    def look(db):
        return rollmill.Observation(Image(picture(7)), stop="finished")

    suite = Suite("s", tools=[look], tasks=[Task("t", "Look.", solution=[])])
    async with client({"suites": [{"use": suite}]}) as session, session.ws_connect("ws") as socket:
        await say(socket, "reset")
        last = await say(socket, "step", tool_name="look")
    assert last["done"] and last["observation"]["messages"][0]["content"][0]["image_url"]["url"] == data_url(picture(7))


async def test_unacknowledged_groups_come_again(server, tmp_path, monkeypatch):
    def call_later(delay, *call, **options):
        timers.append((timer := real(delay, *call, **options), delay, call))
        return timer

    timers, real, sweep = [], asyncio.get_running_loop().call_later, sweep_for(server, concurrency=4)
    monkeypatch.setattr(asyncio.get_running_loop(), "call_later", call_later)
    async with client(sweep, Feed(sweep, out=tmp_path, group_size=2, drop_flat=False), ack_timeout=777) as session:
        first = await next_ids(session, 3)
        assert (await post(session, "ack", group_ids=[first[0], 10**9]))["acknowledged"] == first[:1]
        for timer, delay, (expire, *arguments) in list(timers):
            if delay == 777 and not timer.cancelled():
                expire(*arguments)
        later = await next_ids(session, 8)
        assert set(first) & set(later) == set(first[1:])
        await post(session, "release")
        again = await next_ids(session, 14)
        assert set(later) <= set(again)
        await post(session, "ack", group_ids=again)

        stale = await next_ids(session, 1)
        await post(session, "policy", version=9)
        await post(session, "release")
        (group,) = (await post(session, "next"))["groups"]
        assert group["policy_version"] == 9 and len(group["trials"][1]["sequences"][0]["loss_mask"]) == 21
        assert (await post(session, "ack", group_ids=stale))["acknowledged"] == []
        stats = await (await session.get("feed/stats")).json()
        assert stats["dropped"]["stale"] >= 1 and stats["unacknowledged"] == 1
        dropped = sum(stats["dropped"].values())
        assert stats["drop_rate"] == dropped / (dropped + stats["delivered"] + stats["ready"] + 1)
        assert (await (await session.get("feed/state")).json())["version"] == 9
    rows = rollmill.open(tmp_path).trials.to_table().to_pylist()
    assert sorted(row["group_id"] for row in rows if not row["dropped"]) == sorted([first[0], *again] * 2)


async def test_a_consumer_that_hangs_up_while_waiting_takes_nothing_with_it(server, tmp_path):
    sweep = sweep_for(server, concurrency=2)
    server.hold = lambda body: body in server.requests[4:]
    feed = Feed(sweep, out=tmp_path, group_size=2, drop_flat=False)
    async with client(sweep, feed) as session:
        waiting = asyncio.create_task(next_ids(session, 5))
        await until(lambda: server.held)
        waiting.cancel()
        assert await next_ids(session, 1) == [0]


async def test_bad_requests_are_explained_and_the_key_stays_with_its_host(server, tmp_path, monkeypatch):
    monkeypatch.setenv("POLICY_KEY", "sk-marker")
    sweep = sweep_for(server, endpoint={"api_key_env": "POLICY_KEY"})
    async with client(sweep, Feed(sweep, out=tmp_path)) as session:
        error = (await post(session, "next", 400, cuont=1))["error"]
        assert "cuont" in error and "/" not in error, "the path holds the token"
        assert "no task" in (await post(session, "rollout", 400, task_ids=["nope"]))["error"]
        assert "version" in (await post(session, "policy", 400, version=-1))["error"]
        assert (
            "key"
            in (await post(session, "policy", 400, base_url=server.url.replace("127.0.0.1", "localhost")))["error"]
        )
        assert "variable" in (await post(session, "policy", 400, base_url=server.url + "/${POLICY_KEY}"))["error"]
        for size in ({"n": 8}, {}):  # 8 is also the default
            assert "at most" in (await post(session, "rollout", 400, task_ids=["nope"] * 12_501, **size))["error"]
        await post(session, "policy", base_url=server.url)
        assert (await session.post("feed/next", data=b"[" * 100_000)).status == 400
        assert len((await post(session, "rollout", task_ids=["t1"], n=2))["groups"][0]["trials"]) == 2


async def test_access(monkeypatch):
    monkeypatch.delenv("ROLLMILL_TOKEN", raising=False)
    with pytest.raises(InputError, match="needs a token"):
        async with client(secretive(), host="0.0.0.0"):
            pass
    async with serve(load_sweep(secretive())) as url, aiohttp.ClientSession() as session:
        origin, _, token = url.rpartition("/")
        for address, headers, status in [
            (url, {}, 200),
            (origin, {"Authorization": f"Bearer {token}"}, 200),
            (origin, {}, 401),
            (url[:-1], {}, 401),
            (f"{origin}/é", {}, 401),
        ]:
            assert (await session.get(f"{address}/schema", headers=headers)).status == status
        with pytest.raises(aiohttp.WSServerHandshakeError):
            await session.ws_connect(f"{origin}/ws")
    monkeypatch.setenv("ROLLMILL_TOKEN", TOKEN)
    async with client(secretive()) as session:
        for given, status in [("", 401), (f"Bearer {TOKEN}é", 401), (f"Bearer {TOKEN}", 200)]:
            assert (await session.get("schema", headers={"Authorization": given})).status == status
        with pytest.raises(aiohttp.WSServerHandshakeError):
            await session.ws_connect("ws")


async def test_episodes_are_apart_and_golden_state_never_crosses_the_wire():
    async with client(secretive()) as session:
        one, other, third = [await session.ws_connect("ws") for _ in range(3)]
        heard = [await say(other, "step", content="Hi"), await say(other, "reset", task_id="guess")]
        assert heard[0]["code"] == "SESSION_ERROR"
        assert [message["content"] for message in heard[1]["observation"]["messages"]] == ["Be brief.", "Pick."]
        assert heard[1]["observation"]["tools"][0]["function"]["name"] == "pick"
        await say(one, "reset", task_id="guess", episode_id="mine")
        assert "run.concurrency" in (await say(third, "reset"))["message"]
        assert (await say(one, "step", tool_name="pick", arguments={"n": SECRET}))["observation"]["text"] == "ok"

        calls = [{"function": {"name": "pick", "arguments": '{"n": 1}'}}] * 2
        heard += [await say(other, "step", tool_calls=calls), await say(other, "step"), await say(other, "state")]
        assert len(heard[2]["observation"]["messages"]) == 2 and heard[2]["reward"] is None
        assert (heard[3]["code"], heard[4]["step_count"]) == ("VALIDATION_ERROR", 1)
        heard += [await say(other, "step", content="Done."), await say(other, "state")]
        assert (heard[5]["reward"], heard[5]["done"], heard[6]["done"]) == (0, True, True)
        assert (await say(one, "step", content="Done."))["reward"] == 1

        heard += [await say(other, "reset", task_id="broken"), await say(other, "step", content="Done.")]
        assert heard[-1]["code"] == "EXECUTION_ERROR"
        heard += [await (await session.get(path)).text() for path in ("metadata", "schema")]
        assert str(SECRET) not in json.dumps(heard)

        await say(one, "reset", task_id="guess")
        endings = [await say(one, "step", tool_name="nope") for _ in range(3)]
        assert [step["observation"].get("stop_reason") for step in endings] == [None, None, "max_steps"]
        await one.send_str("{")
        assert (await one.receive_json())["data"]["code"] == "INVALID_JSON"


async def test_a_closed_connection_frees_its_episode():
    async with client(secretive()) as session:
        for _ in range(5):
            async with session.ws_connect("ws") as socket:
                assert "observation" in await say(socket, "reset", seed=3)


async def test_an_episode_that_called_a_tool_leaves_nothing_behind():
    sweep = for_local_agent(load_sweep(secretive()))
    episodes = Episodes(sweep, make_plan(sweep))
    async with episodes.running():
        async with episodes.open("guess", 0) as episode:
            await episode.advance()
            await episode.advance(Turn("", [ToolCall("", "pick", '{"n": 1}')], "stop", Usage()))
            assert episodes._coordinator.progress().live == 1
        await until(lambda: not episodes._coordinator.progress().live)


async def test_a_served_tool_that_never_returns_ends_its_episode(hanging):
    async def wait(db):
        """Wait for a reply."""
        hanging.set()
        await asyncio.Event().wait()

    suite = Suite("stuck", state={}, tools=[wait], tasks=[Task("t", "Wait.", grade=lambda db: True)])
    sweep = for_local_agent(load_sweep({"suites": [{"use": suite}], "run": {"tool_timeout": 0.05}}))
    episodes = Episodes(sweep, make_plan(sweep))
    async with episodes.running(), episodes.open("t", 0) as episode:
        await episode.advance()
        result = await episode.advance(Turn("", [ToolCall("", "wait", "{}")], "stop", Usage()))
    assert "run.tool_timeout" in result.error


def test_the_real_openenv_client_plays_tau_bench_through_the_command(tmp_path, benchmark_data, monkeypatch):
    core = pytest.importorskip("openenv.core", reason="needs openenv")
    benchmark_data("tau-bench")
    monkeypatch.setenv("ROLLMILL_TOKEN", TOKEN)
    (tmp_path / "sweep.yaml").write_text("suites: [tau-bench:airline]\n")
    process = start("serve", tmp_path / "sweep.yaml", "--simulate", "--port", "0")
    suite = load_suite(SuiteRef("tau-bench", {"domain": "airline"}))
    try:
        url, headers = process.stdout.readline().strip(), {"Authorization": f"Bearer {TOKEN}"}
        with core.GenericEnvClient(base_url=url, headers=headers).sync() as env:
            for task_id, solve, reward in [("0", True, 1), ("0", False, 0), ("2", True, 1)]:
                task = suite.describe(task_id)
                assert len(env.reset(task_id=task_id).observation["tools"]) == 14
                for step in task.solution if solve else ():
                    assert not env.step({"tool_name": step.name, "arguments": dict(step.arguments)}).done
                result = env.step({"content": task.answer})
                assert (result.done, result.reward, env.state()["task_id"]) == (True, reward, task_id)
    finally:
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=60)
    assert process.returncode == 0


async def test_a_served_feed_is_mixed_scored_sampled_and_evaluated(server, tmp_path):
    (tmp_path / "shaping.py").write_text("def score(group):\n    return [5, -5]\n")
    sweep = sweep_for(server, concurrency=2, suites=suites_of(a={}, b={"size": 2, "weight": 0}))
    controls = {"score": _load(str(tmp_path / "shaping.py"), "score"), "sampler": _sampler("signal")}
    async with client(sweep, Feed(sweep, out=tmp_path / "run", group_size=2, **controls)) as session:
        (arm,) = (await post(session, "evaluate", suites=["b"], repeats=2))["arms"]
        assert (arm["suite"], arm["scored"]) == ("b", 4)
        assert "there is no" in (await post(session, "evaluate", 400, suites=[str(tmp_path / "shaping.py")]))["error"]
        assert "there is no" in (await post(session, "mix", 400, weights={"c": 1}))["error"]
        assert await post(session, "tasks", count=2) == {"task_ids": ["a/t0", "a/t1"], "more": True}
        await post(session, "mix", weights={"a": 0, "b": 1})
        assert await post(session, "tasks", count=2) == {"task_ids": ["b/t0", "b/t1"], "more": False}
        (group,) = (await post(session, "next"))["groups"]
        assert (group["suite"], [trial["reward"] for trial in group["trials"]]) == ("b", [5, -5])
        state, stats = [await (await session.get(f"feed/{name}")).json() for name in ("state", "stats")]
        assert (state["mix"], state["sampler"]) == ({"a": 0, "b": 1}, "SignalSampler")
        assert stats["by_suite"]["b"]["mean_training_reward"] == pytest.approx(0)
        await post(session, "pause")
        assert "paused" in (await post(session, "rollout", 409, task_ids=["a/t0"]))["error"]
    with pytest.raises(InputError, match="defines `other`"):
        _load(f"{tmp_path}/shaping.py:other", "score")
