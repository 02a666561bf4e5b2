"""llama.cpp: its recorded exchanges, and a real server where $ROLLMILL_LLAMA_URL names one (see docs/models.md)."""

import json
import os
from urllib.request import Request, urlopen

import pytest

import rollmill
from rollmill_envs.protocol import Prompt
from rollmill_workers.models.turn import CallError, Remedy, Tokens
from tests.support.scripted_http import HANG_UP, WEATHER, answer, response, talking_to

URL = os.environ.get("ROLLMILL_LLAMA_URL", "")
real = pytest.mark.skipif(not URL, reason="needs a llama.cpp server with SmolLM2-360M at $ROLLMILL_LLAMA_URL")
GREEDY = {"name": "smollm2", "server": "llama.cpp", "sampling": {"temperature": 0, "max_tokens": 60}}
EMOJI = "Copy exactly: 🦜🦩 🦜🦩 🦜🦩 🦜🦩 🦜🦩"


@pytest.fixture
def replay(benchmark_data):
    def recorded(name):
        return answer([(benchmark_data("llama-cpp") / f"{name}.response.http").read_bytes(), 0.05, HANG_UP])

    return recorded


async def test_recorded_replies(replay):
    one = await replay("tool_call")
    assert [(call.name, call.arguments) for call in one.calls] == [("get_weather", '{"city": "Paris"}')]
    assert (one.usage.input, one.usage.output, one.usage.cached, one.model) == (114, 31, 0, "smollm2")
    assert len({call.arguments for call in (await replay("parallel_calls")).calls}) == 2
    for name in ("plain_text", "logprobs"):
        turn = await replay(name)
        assert (bool(turn.text), turn.calls, turn.finish) == (True, [], "stop")
    cut = await replay("length_cutoff")
    assert (cut.finish, cut.calls, cut.usage.cached) == ("length", [], 107)
    assert (await replay("context_overflow")).finish == "overflow"


@pytest.mark.parametrize("name", ["logprobs_with_tools", "bad_arguments_in_history", "lone_surrogate"])
async def test_recorded_mistakes_are_not_retried(replay, name):
    with pytest.raises(CallError) as caught:
        await replay(f"error_{name}")
    assert caught.value.remedy is Remedy.FAIL_ATTEMPT


def token_in_server(request):
    """Writes a two-token character and the end token, reporting probabilities for the last two only, as it does."""
    body = request.body
    if request.target == "/apply-template":
        return response(200, {"prompt": "Hello"})
    if request.target == "/tokenize":
        pieces = [{"piece": [0xC3]}, {"piece": [0xA9]}, {"piece": "<end>"}]
        return response(200, {"tokens": pieces if body.get("with_pieces") else [1]})
    if request.target == "/v1/chat/completions":
        call = {"id": "a", "function": {"name": body["messages"][-1]["content"], "arguments": "{}"}}
        return response(200, {"choices": [{"message": {"tool_calls": [call]}}]})
    entries = [{"id": 7, "logprob": -2, "bytes": [0xC3, 0xA9]}, {"id": 2, "logprob": -3, "bytes": []}]
    if body["n_predict"] == 1:
        entries = [{"id": 9, "top_logprobs": [{"id": 7, "logprob": -len(body["prompt"])}]}]
    sampled = {"content": "é", "tokens": [7, 7, 2], "stop_type": "eos", "completion_probabilities": entries}
    return response(200, sampled)


async def test_the_token_in_route_fills_in_hidden_logprobs_and_has_the_server_parse_calls():
    turn = await answer(token_in_server, server="llama.cpp", capture_tokens=True)
    assert turn.tokens == Tokens([1], [7, 7, 2], [-1, -2, -3])
    assert [call.name for call in turn.calls] == ["é"]


def native(path, **body):
    with urlopen(Request(URL.removesuffix("/v1") + path, json.dumps(body).encode())) as reply:
        return json.load(reply)


@real
async def test_tool_calls_work_while_capturing_tokens():
    asking = {"prompt": Prompt((), (WEATHER,)), "opening": "What is the weather in Paris?", **GREEDY}
    async with talking_to(URL, **asking) as plain, talking_to(URL, capture_tokens=True, **asking) as talk:
        expected, turn = await plain.send(), await talk.send()
        assert [(c.name, json.loads(c.arguments)) for c in turn.calls] == [("get_weather", {"city": "Paris"})]
        assert (turn.text, turn.usage.input) == (expected.text, expected.usage.input)
        assert len(turn.tokens.output_ids) == len(turn.tokens.logprobs) == turn.usage.output
        talk.chat.add_turn(turn)
        talk.chat.add({"role": "tool", "tool_call_id": turn.calls[0].id, "content": "Sunny \ud83d"})
        so_far = turn.tokens.prompt_ids + turn.tokens.output_ids
        assert (await talk.send(calls=1)).tokens.prompt_ids[: len(so_far)] == so_far


@real
async def test_ids_and_logprobs_are_whole_on_emoji():
    settings = GREEDY | {"sampling": {"temperature": 0, "max_tokens": 10}}
    async with talking_to(URL, prompt=Prompt(()), opening=EMOJI, capture_tokens=True, **settings) as talk:
        turn = await talk.send()
    tokens = turn.tokens
    assert turn.text.startswith("🦜🦩") and turn.finish == "length"
    own = native("/completion", prompt=tokens.prompt_ids, n_predict=10, temperature=0, return_tokens=True, n_probs=1)
    assert tokens.output_ids == own["tokens"]
    assert len(own["completion_probabilities"]) < len(tokens.logprobs) == 10
    assert all(-5 < logprob <= 0 for logprob in tokens.logprobs)


@real
@pytest.mark.parametrize("capture_tokens", [False, True])
async def test_real_overflow(capture_tokens):
    async with talking_to(URL, opening="word " * 20_000, capture_tokens=capture_tokens, **GREEDY) as talk:
        assert (await talk.send()).finish == "overflow"


SUITE = '''
from rollmill import Suite, Task, call

def get_weather(db, city: str) -> str:
    """Get the weather in a city"""
    db["asked"][city] = {"answered": True}
    return "Sunny"

tasks = [
    Task(id=city, prompt=f"What is the weather in {city}?", solution=[call("get_weather", city=city)])
    for city in ("Paris", "Oslo")
]
suite = Suite(name="weather", system="Use the tools.", state={"asked": {}}, tools=[get_weather], tasks=tasks)
'''


@real
def test_a_sweep(tmp_path):
    (tmp_path / "weather.py").write_text(SUITE)
    sweep = {
        "suites": [{"use": str(tmp_path / "weather.py")}],
        "repeats": 2,
        "endpoints": {"local": {"base_url": URL, "server": "llama.cpp", "limits": {"max_in_flight": 2}}},
        "models": {"smol": {"endpoint": "local", "name": "smollm2", "price": {"input": 1, "output": 2}}},
        "agent": {"model": "smol", "temperature": 0, "max_steps": 2, "max_tokens": 80},
        "run": {"workers": 1},
    }
    rows = rollmill.run(sweep, out=tmp_path / "run").trials.to_table().to_pylist()
    assert len(rows) == 4 and any(row["passed"] for row in rows)
    for row in rows:
        assert row["model"] == "smollm2" and row["tool_calls"] >= 1 and row["cached_tokens"] > 0
        assert row["cost_usd"] == pytest.approx((row["input_tokens"] + 2 * row["output_tokens"]) / 1e6)
