import asyncio
import json

import pytest

import rollmill
from tests.support.api_streams import EVENTS, body_of, sse
from tests.support.counter import cli, text_of
from tests.support.scripted_http import END, KEY, STREAM_HEAD, chunk, response, serving, stream

SUITE = """
from rollmill import Suite, Task, call

def pay(db, name: str) -> str:
    "Pay someone."
    db["paid"][name] = {"times": db["paid"].get(name, {"times": 0})["times"] + 1}
    return "Paid"

task = Task(id="t", prompt="Pay Ann.", solution=[call("pay", name="Ann")])
suite = Suite(name="pay", system="Help.", state={"paid": {}}, tools=[pay], tasks=[task])
"""


@pytest.mark.parametrize("api", EVENTS)
async def test_a_cut_stream_runs_no_tool_and_an_overflow_is_graded(api, tmp_path):
    paying = body_of(api, thought="Hm.", calls=[("pay", '{"name": "Ann"}')])
    unfinished = b"\n\n".join(paying.split(b"\n\n")[: -4 if api == "openai-chat" else -2])
    overflow = response(400, {"error": {"message": "prompt is too long"}})
    async with serving([STREAM_HEAD, chunk(unfinished), END], stream(paying), overflow) as server:
        sweep = sweep_for(tmp_path, api, server.url)
        sweep["models"] = {"m": {"endpoint": "e", "name": "m", "price": {"input": 1e6, "output": 1e6}}}
        run = await rollmill.run_async(sweep, out=tmp_path / "run", quiet=True)
    (row,) = run.trials.to_table().to_pylist()
    assert (row["passed"], row["stop_reason"], row["tool_calls"]) == (True, "context_overflow", 1)
    assert (row["input_tokens"], row["cost_usd"], len(server.requests)) == (100, 120, 3)


def sweep_for(folder, api, url, **endpoint):
    (folder / "pay.py").write_text(SUITE)
    return {
        "suites": [{"use": str(folder / "pay.py")}],
        "endpoints": {"e": {"api": api, "base_url": url, **endpoint}},
        "agent": {"model": "m"},
        "run": {"workers": 0},
    }


@pytest.mark.parametrize("api", EVENTS)
async def test_reasoning_goes_back_unchanged_after_a_resume(api, tmp_path):
    paying = stream(body_of(api, thought="Hm, Ann.", calls=[("pay", '{"name": "Ann"}')]))
    async with serving(paying, response(401, {}), stream(body_of(api, text="Done."))) as server:
        sweep = sweep_for(tmp_path, api, server.url)
        with pytest.warns(rollmill.IncompleteRunWarning):
            await rollmill.run_async(sweep, out=tmp_path / "run", quiet=True)
        run = await rollmill.run_async(sweep, out=tmp_path / "run", quiet=True)
    _, before, after = (request.body for request in server.requests)
    assert after == before and "Hm, Ann." in json.dumps(after)
    assert api == "openai-chat" or '"sealed"' in json.dumps(after)
    assert run.trials.to_table()["passed"].to_pylist() == [True]


async def test_a_key_that_the_endpoint_echoes_is_in_no_file_or_log(tmp_path, monkeypatch):
    def echo(status):
        return lambda request: response(status, {"error": {"message": f"Echo: {request.headers['authorization']}"}})

    in_stream = stream(sse([{"error": {"message": f"Echo: {KEY}"}}]))
    answer = stream(body_of("openai-chat", text=f"The key is {KEY}."))
    monkeypatch.setenv("MARKER", KEY)
    async with serving(echo(429), in_stream, echo(500), echo(400), echo(401), answer) as server:
        sweep = sweep_for(tmp_path, "openai-chat", server.url, api_key_env="MARKER", max_attempts=2)
        sweep |= {"repeats": 3, "run": {"workers": 0, "concurrency": 1}}
        (tmp_path / "sweep.yaml").write_text(json.dumps(sweep))
        out = tmp_path / "run"
        stopped = await asyncio.to_thread(cli, "run", tmp_path / "sweep.yaml", "--out", out)
        written = text_of(out)
        resumed = await asyncio.to_thread(cli, "resume", out)
    assert (stopped.returncode, resumed.returncode) == (3, 0)
    assert "Echo: Bearer [hidden:MARKER]" in stopped.stderr and written.count("Echo: Bearer [hidden:MARKER]") >= 3
    shown = stopped.stdout + stopped.stderr + resumed.stdout + resumed.stderr
    assert KEY.rpartition("/")[2] not in shown + written + text_of(out)
