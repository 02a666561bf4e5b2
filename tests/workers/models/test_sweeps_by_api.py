import pytest

import rollmill
from tests.support.api_streams import EVENTS, body_of
from tests.support.scripted_http import END, STREAM_HEAD, chunk, response, serving, stream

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
    (tmp_path / "pay.py").write_text(SUITE)
    paying = body_of(api, thought="Hm.", calls=[("pay", '{"name": "Ann"}')])
    unfinished = b"\n\n".join(paying.split(b"\n\n")[: -4 if api == "openai-chat" else -2])
    overflow = response(400, {"error": {"message": "prompt is too long"}})
    async with serving([STREAM_HEAD, chunk(unfinished), END], stream(paying), overflow) as server:
        sweep = {
            "suites": [{"use": str(tmp_path / "pay.py")}],
            "endpoints": {"e": {"api": api, "base_url": server.url}},
            "models": {"m": {"endpoint": "e", "name": "m", "price": {"input": 1e6, "output": 1e6}}},
            "agent": {"model": "m"},
            "run": {"workers": 0},
        }
        run = await rollmill.run_async(sweep, out=tmp_path / "run", quiet=True)
    (row,) = run.trials.to_table().to_pylist()
    assert (row["passed"], row["stop_reason"], row["tool_calls"]) == (True, "context_overflow", 1)
    assert (row["input_tokens"], row["cost_usd"], len(server.requests)) == (100, 120, 3)
