"""Sweeps against servers that refuse settings in the words of their sources."""

import asyncio
import json
import warnings
from dataclasses import replace

import pytest

import rollmill
from rollmill_workers.models.providers import server_of
from rollmill_workers.models.turn import CallError, Remedy
from rollmill_workers.settings import Endpoint
from tests.support.api_streams import Said, body_of, chat_chunk, responses_events, sse
from tests.support.scripted_http import answer, response, serving, stream, talking
from tests.support.sweeps import plan_of

TRIALS = 12
CHAT, RESPONSES, MESSAGES = "openai-chat", "openai-responses", "anthropic"


def refusal(message, status=400, **fields):
    return response(status, {"error": {"message": message, "type": "invalid_request_error", **fields}})


def refusing(api, fields, script):
    """Refuses a request that has all the fields. It takes a moment, in which a crowd would arrive."""

    def respond(request):
        return [0.02, *script] if request.body.keys() >= set(fields.split()) else stream(body_of(api))

    return respond


async def sweep(out, script, api=CHAT, defaults=None, agent=None, endpoint=None, **keys):
    def note(db, text: str) -> str:
        """Take a note."""
        return "Noted."

    tasks = [rollmill.Task(id=str(number), prompt="Hello.", says=["Fine"]) for number in range(TRIALS)]
    suite = rollmill.Suite(name="s", tools=[note], tasks=tasks, defaults={"agent": defaults or {}})
    async with serving(script) as server:
        keys |= {"suites": [suite], "agent": {"model": "m", **(agent or {})}, "run": {"workers": 0}}
        keys["endpoints"] = {"e": {"api": api, "base_url": server.url, **(endpoint or {})}}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", rollmill.IncompleteRunWarning)
            run = await rollmill.run_async(keys, out=out, quiet=True)
    return run, [request.body for request in server.requests], " ".join(str(one.message) for one in caught)


def dropped(run):
    """What every trial went without."""
    rows = run.trials.to_table().to_pylist()
    assert rows and len(rows) % TRIALS == 0 and all(row["passed"] for row in rows)
    (labels,) = {tuple(row["dropped_defaults"] or ()) for row in rows}
    return [label.removeprefix("agent: ") for label in labels]


REFUSALS = {
    "Claude": (MESSAGES, "temperature", {"temperature": 0}, refusal("`temperature` is deprecated for this model.")),
    "Responses": (
        RESPONSES,
        "top_p",
        {"top_p": 0.5},
        refusal("Unsupported parameter: 'top_p' is not supported with this model.", param="top_p"),
    ),
    "chat": (
        CHAT,
        "temperature",
        {"temperature": 0},
        refusal("Unsupported value: 'temperature' does not support 0 with this model. Only the default (1) value is."),
    ),
    "effort": (
        RESPONSES,
        "reasoning",
        {"reasoning_effort": "none"},
        refusal("Unsupported value: 'none' is not supported with this model.", param="reasoning.effort"),
    ),
    "thinking": (
        MESSAGES,
        "thinking",
        {"reasoning_effort": "low"},
        refusal("adaptive thinking is not supported on this model"),
    ),
    "LiteLLM": (
        CHAT,
        "parallel_tool_calls",
        {"parallel_tool_calls": False},
        refusal("litellm.UnsupportedParamsError: bedrock does not support parameters: ['parallel_tool_calls']"),
    ),
    "Mistral": (
        CHAT,
        "min_p",
        {"extra_body": {"min_p": 0.1}},
        response(422, {"message": {"detail": [{"type": "extra_forbidden", "loc": ["body", "min_p"], "input": 0.1}]}}),
    ),
    "in a 200": (
        CHAT,
        "temperature",
        {"temperature": 0},
        stream(sse([{"error": {"code": 400, "message": "temperature must be 1"}}])),
    ),
}
every_refusal = pytest.mark.parametrize(("api", "field", "setting", "script"), REFUSALS.values(), ids=REFUSALS)


@every_refusal
async def test_a_suites_default_is_dropped_and_noted(tmp_path, api, field, setting, script):
    run, requests, _ = await sweep(tmp_path, refusing(api, field, script), api, defaults=setting)
    (label,) = dropped(run)
    assert label.startswith(*setting)
    assert len(requests) == TRIALS + 1 or script is REFUSALS["in a 200"][3]


@every_refusal
async def test_a_users_setting_stops_the_run_with_the_fix(tmp_path, api, field, setting, script):
    run, requests, warned = await sweep(tmp_path, refusing(api, field, script), api, defaults=setting, agent=setting)
    assert f"m does not accept this agent.{next(iter(setting))}" in warned and "remove it" in warned
    assert not run.trials.to_table() and all(field in request for request in requests)
    assert len(requests) == 1 or script is REFUSALS["in a 200"][3]


async def test_the_fix_goes_on_in_the_same_directory_and_the_report_has_the_note(tmp_path):
    api, field, setting, script = REFUSALS["Claude"]
    await sweep(tmp_path, refusing(api, field, script), api, setting, {"temperature": 0.5})
    run, _, _ = await sweep(tmp_path, refusing(api, field, script), api, setting)
    assert "dropped: agent: temperature=0 (12 trials)" in " ".join(str(run.report()).split())


async def test_include_is_dropped_where_only_param_names_it(tmp_path):
    script = refusal("This is not for this model.", param="include")
    run, requests, _ = await sweep(tmp_path, refusing(RESPONSES, "include", script), RESPONSES)
    assert (dropped(run), len(requests)) == (["include"], TRIALS + 1)


async def test_of_two_that_do_not_go_together_the_default_gives_way(tmp_path):
    script = refusing(MESSAGES, "top_p temperature", refusal("`top_p` and `temperature` cannot both be specified."))
    run, requests, _ = await sweep(tmp_path, script, MESSAGES, {"temperature": 0}, {"top_p": 0.5})
    assert (dropped(run), requests[-1]["top_p"]) == (["temperature=0"], 0.5)


async def test_an_agents_keyword_is_a_default_too(tmp_path):
    async def agent(trial):
        return (await trial.model.chat(trial.messages, temperature=0.5))["content"]

    api, field, _, script = REFUSALS["chat"]
    run, requests, _ = await sweep(tmp_path, refusing(api, field, script), agent={"strategy": agent})
    assert (dropped(run), len(requests)) == (["temperature=0.5"], TRIALS + 1)


async def test_arms_that_ask_the_same_of_a_model_share_its_first_call(tmp_path):
    api, field, setting, script = REFUSALS["chat"]
    matrix = {"agent.system": ["One.", "Two."]}
    run, requests, _ = await sweep(tmp_path, refusing(api, field, script), defaults=setting, matrix=matrix)
    assert (dropped(run), len(requests)) == (["temperature=0"], 2 * TRIALS + 1)


@pytest.mark.parametrize(
    ("api", "agent", "absent", "noted"),
    [
        (RESPONSES, {"model": "gpt-4.1"}, "include", []),
        (RESPONSES, {"model": "gpt-5.4"}, "seed", []),
        (
            RESPONSES,
            {"model": "gpt-5.4", "reasoning_effort": "low"},
            "temperature",
            ["max_tokens=128", "temperature=0"],
        ),
        (RESPONSES, {"model": "gpt-6-sol", "reasoning_effort": "none"}, "seed", []),
        (RESPONSES, {"model": "gpt-6.2-sol"}, "temperature", ["max_tokens=128", "temperature=0"]),
        (MESSAGES, {"model": "claude-haiku-4-5"}, "seed", []),
        (MESSAGES, {"model": "claude-opus-4-7"}, "temperature", ["temperature=0"]),
        (CHAT, {"model": "anthropic/claude-sonnet-5.5"}, "temperature", ["max_tokens=128", "temperature=0"]),
    ],
)
async def test_a_known_refusal_costs_no_request(tmp_path, api, agent, absent, noted):
    defaults = {"temperature": 0, "max_tokens": 128}
    run, requests, _ = await sweep(tmp_path, refusing(api, absent, refusal("No.")), api, defaults, agent)
    assert (dropped(run), len(requests), "temperature" in requests[0]) == (noted, TRIALS, not noted)


def small_window(api, message):
    def respond(request):
        limit = request.body.get("max_tokens") or request.body.get("max_output_tokens") or 0
        if limit > 8192:
            return refusal(message.format(limit))
        if limit > 8000:
            return refusal("Requested token count exceeds the model's maximum context length, for the completion.")
        return stream(body_of(api))

    return respond


VLLM = "max_tokens={} cannot be greater than max_model_len=8192. Please request fewer output tokens."
SGLANG = "max_completion_tokens is too large: {}.This model supports at most 8192 completion tokens."


@pytest.mark.parametrize("api", [CHAT, RESPONSES, MESSAGES])
@pytest.mark.parametrize("message", [VLLM, SGLANG, "max_tokens is too large"])
async def test_our_output_limit_gives_way_to_a_small_window(api, message):
    turn = await answer(small_window(api, message), api=api)
    assert (turn.text, turn.dropped) == ("Fine.", ("max_tokens above 8192" if "{}" in message else "max_tokens",))


@pytest.mark.parametrize("message", ["max_tokens must not be less than 16", "prompt and max_tokens exceed the quota"])
async def test_one_odd_refusal_does_not_lower_the_limit_of_other_calls(message):
    async with talking(refusal(message), api=MESSAGES) as talk:
        with pytest.raises(CallError):
            await talk.send()
    assert talk.client.max_output_tokens == 16000


async def test_the_users_output_limit_does_not(tmp_path):
    _, requests, warned = await sweep(tmp_path, small_window(CHAT, VLLM), agent={"max_tokens": 9000})
    assert "does not accept this agent.max_tokens" in warned and len(requests) == 1


@pytest.mark.parametrize(
    "script",
    [
        refusal("Invalid schema for function 'set': 'temperature' must have a type."),
        refusal("The temperature of 3 must be text.", param="messages[1].content"),
        refusal("tools.0.input_schema.properties.temperature: is invalid"),
        refusal("[{'msg': 'Value error, must have a role', 'input': {'temperature': 0, 'seed': 1}}]"),
    ],
)
async def test_a_setting_is_not_blamed_for_being_mentioned(script):
    async with talking(script, sampling={"temperature": 0}) as talk:
        with pytest.raises(CallError) as caught:
            await talk.send()
    assert (caught.value.remedy, len(talk.requests)) == (Remedy.FAIL_ATTEMPT, 1)


async def test_a_crowd_that_is_refused_together_drops_one_setting():
    script = refusing(CHAT, "top_p temperature", refusal("`temperature` and `top_p` cannot both be specified."))
    async with talking(script, sampling={"temperature": 0, "top_p": 0.5}) as talk:
        dialect = talk.client._dialect
        dialect.spec = replace(dialect.spec, defaults=frozenset({"temperature", "top_p"}))
        turns = await asyncio.gather(*(talk.send() for _ in range(5)))
    assert {turn.dropped for turn in turns} == {("temperature=0",)}


def failed(code):
    return stream(sse([{"type": "response.failed", "response": {"error": {"code": code, "message": "Blocked."}}}]))


OUTPUT_FILTER = {"type": "invalid_request_error", "message": "Output blocked by content filtering policy"}
POLICIES = ("misalignment_policy_violation", "bio_policy", "cyber_policy")


@pytest.mark.parametrize(
    ("api", "script"),
    [
        *((RESPONSES, failed(code)) for code in POLICIES),
        *((CHAT, refusal("Blocked.", status, code=code)) for code in POLICIES for status in (400, 403)),
        (MESSAGES, response(400, {"type": "error", "error": OUTPUT_FILTER})),
        (MESSAGES, stream(sse([{"type": "error", "error": OUTPUT_FILTER | {"type": "api_error"}}]))),
    ],
)
async def test_a_policy_block_is_a_refusal_and_is_not_drawn_again(api, script):
    async with talking(script, api=api) as talk:
        assert ((await talk.send()).finish, len(talk.requests)) == ("refusal", 1)


@pytest.mark.parametrize(("server", "turns", "stops"), [(None, [], True), ("vllm", None, True), ("vllm", [9], False)])
async def test_vllms_responses_route_is_refused_where_it_hides_aborts(tmp_path, server, turns, stops):
    events = responses_events(Said())
    events[-1]["response"]["usage"]["input_tokens_details"]["input_tokens_per_turn"] = turns
    run, _, warned = await sweep(tmp_path, stream(sse(events)), RESPONSES, endpoint={"server": server})
    assert (len(run.trials.to_table()), "set the endpoint's api to openai-chat" in warned) == (
        TRIALS * (not stops),
        stops,
    )


@pytest.mark.parametrize(("later", "cached"), [({"prompt_tokens_details": {"cached_tokens": 64}}, 64), ({}, None)])
async def test_a_count_of_cached_tokens_that_is_left_out_is_zero_if_others_come(tmp_path, later, cached):
    def respond(request):
        first = len(request.body["messages"]) == 1
        call = {"index": 0, "id": "a", "function": {"name": "note", "arguments": json.dumps({"text": "x"})}}
        usage = {"prompt_tokens": 100, "completion_tokens": 5, **({} if first else later)}
        return stream(sse([chat_chunk({"tool_calls": [call]} if first else {"content": "Fine."}, "stop", usage=usage)]))

    run, _, _ = await sweep(tmp_path, respond)
    assert set(run.trials.to_table()["cached_tokens"].to_pylist()) == {cached}


async def test_ollama_is_asked_on_the_route_that_does_not_cut_a_prompt():
    call = {"id": "a", "function": {"name": "get_weather", "arguments": {"city": "Oslo"}}}
    message = {"role": "assistant", "content": "", "thinking": "Hm.", "tool_calls": [call]}
    said = {"message": message, "done": True, "done_reason": "stop", "prompt_eval_count": 9, "eval_count": 5}
    too_long = response(400, {"error": "the input length exceeds the context length"})
    sampling = {"temperature": 0, "max_tokens": 50, "send_seed": False, "extra_body": {"options": {"num_ctx": 99}}}
    async with talking(response(200, said), too_long, server="ollama", sampling=sampling) as talk:
        turn = await talk.send()
        talk.chat.add_turn(turn)
        talk.chat.add({"role": "tool", "tool_call_id": "a", "content": "Sunny"})
        assert (await talk.send()).finish == "overflow"
    assert (turn.calls[0].arguments, turn.reasoning, turn.usage.input) == ('{"city":"Oslo"}', "Hm.", 9)
    _, request = talk.requests
    assert (request.target, request.body["truncate"], request.body["shift"]) == ("/api/chat", False, False)
    assert request.body["options"] == {"temperature": 0, "num_predict": 50, "num_ctx": 99}
    assert request.body["messages"][-2] == message | {"tool_calls": [call | {"type": "function"}]}
    assert request.body["messages"][-1]["tool_name"] == "get_weather"


@pytest.mark.parametrize(
    ("url", "server"),
    [
        ("http://localhost:11434/v1", "ollama"),
        ("https://us-east5-aiplatform.googleapis.com:443/v1", "vertex"),
        ("https://bedrock-mantle.us-east-1.api.aws/anthropic", "bedrock"),
        ("https://api.mistral.ai/v1", "mistral"),
        ("https://api.mistral.ai.example/v1", None),
    ],
)
def test_a_server_is_known_by_its_host(url, server):
    assert server_of(Endpoint(base_url=url)) == server


@pytest.mark.parametrize(
    ("model", "endpoint", "api"),
    [
        ("claude-sonnet-5-6", "base_url: https://api.anthropic.com", MESSAGES),
        ("gpt-5.4", "base_url: https://api.openai.com/v1", RESPONSES),
        ("codex-next", "base_url: https://eu.api.openai.com/v1", RESPONSES),
        ("gpt-5.4", "base_url: https://api.openai.com/v1, api: openai-chat", CHAT),
        ("gpt-5.4", "base_url: https://api.openai.com/v1/chat/completions", CHAT),
        ("claude-sonnet-5-6", "base_url: https://gateway.example/v1", CHAT),
    ],
)
def test_an_endpoint_on_a_providers_host_keeps_its_api(tmp_path, monkeypatch, model, endpoint, api):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(name, "none")
    plan = plan_of(tmp_path, head=f"endpoints: {{e: {{{endpoint}, limits: {{rpm: 60}}}}}}\n", agent=model)
    assert plan.job.cells[0].agent.endpoint.api == api
