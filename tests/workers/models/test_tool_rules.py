"""Tools and histories against each provider's rules."""

import json
import os

import jsonschema
import msgspec
import pytest

import rollmill
from rollmill_envs.protocol import Prompt, TrialContext
from rollmill_tasks.loader import load_suite, resolve_ref
from rollmill_workers.models.turn import ToolCall, Turn, Usage, call_as_dict
from tests.support.api_streams import Said as Saying
from tests.support.api_streams import anthropic_events, body_of, chat_chunk, sse
from tests.support.episodes import Scripted
from tests.support.provider_rules import PROVIDERS, functions, past_calls, strict
from tests.support.scripted_http import WEATHER, response, serving, stream, talking

every_provider = pytest.mark.parametrize("provider", PROVIDERS)
TEXT = {"type": "string"}


def tool(name, **schema):
    return {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": schema}}


def record(**properties):
    return {"type": "object", "properties": properties}


NODE = record(label=TEXT, children={"type": "array", "items": {"$ref": "#/$defs/Node"}})
AWKWARD = {
    "files.read": ({"type": "object"}, {}),
    "files_read": ({}, {}),
    "9 größe/" + "x" * 150: (record(a={"type": "array"}, b={"type": "object"}), {"a": [1], "b": {"c": 2}}),
    "odata": (record(**{"$filter": TEXT, "_filter": TEXT, "a b": TEXT, "k" * 70: TEXT, "x-y.z": TEXT}), {}),
    "union": (
        {"oneOf": [record(id=TEXT) | {"required": ["id"]}, {"$ref": "#/$defs/Node"}], "$defs": {"Node": NODE}},
        {"label": "a", "children": [{"label": "b"}]},
    ),
    "rooted": ({"$ref": "#/definitions/In", "definitions": {"In": record(n={"type": "integer"})}}, {"n": 1}),
    "keywords": (
        record(
            word=TEXT | {"pattern": r"^\p{L}+$", "format": "uri"},
            kind={"const": "a"},
            size={"type": "integer", "enum": [1, 2], "exclusiveMinimum": 0},
            maybe={"type": ["string", "null"], "description": "Optional."},
            either={"anyOf": [TEXT, {"type": "integer"}, {"type": "null"}], "default": None},
            pair={"type": "array", "prefixItems": [TEXT, {"type": "number"}]},
            table={"type": "object", "additionalProperties": TEXT},
            both={"allOf": [record(a=TEXT), record(b=TEXT)]},
            same={"$ref": "#/properties/kind", "type": "string"},
            pattern=TEXT,
            items=record(properties=TEXT),
        )
        | {"$schema": "https://json-schema.org/draft/2020-12/schema", "additionalProperties": False},
        {"kind": "a", "size": 1, "either": 3, "pair": ["a", 1.5], "both": {"a": "", "b": ""}, "table": {"k": "v"}},
    ),
}
"""By name: a schema, and arguments that it allows."""


@every_provider
async def test_awkward_tools_are_accepted_and_allow_what_they_did(provider):
    tools = [tool(name, **schema) for name, (schema, _) in AWKWARD.items()]
    before = json.dumps(tools)
    async with talking(strict(provider), prompt=Prompt((), tools), **PROVIDERS[provider][1]) as talk:
        assert (await talk.send()).text == "Fine."
    (request,) = talk.requests
    for (_, schema), (_, arguments) in zip(functions(request.body), AWKWARD.values(), strict=True):
        jsonschema.Draft202012Validator(schema or {}).validate(arguments)
    assert json.dumps(tools) == before
    assert "p{L}" in json.dumps(request.body) and "exclusiveMinimum" in json.dumps(request.body)


@every_provider
async def test_the_mock_refuses_these_tools_as_they_are(provider):
    tools = [tool(name, **schema) for name, (schema, _) in AWKWARD.items()]
    with pytest.raises(AssertionError):
        PROVIDERS[provider][0]({"tools": tools, "messages": [{"role": "user", "content": "Hi."}]})


@every_provider
async def test_a_history_from_elsewhere_is_accepted(provider):
    calls = [call_as_dict("functions.files.read:" + "0" * 40, "files.read", "{}"), call_as_dict("b", "made up!", "{}")]
    async with talking(strict(provider), prompt=Prompt((), [tool("files.read")]), **PROVIDERS[provider][1]) as talk:
        talk.chat.add({"role": "assistant", "content": None, "tool_calls": calls})
        for call in calls:
            talk.chat.add({"role": "tool", "tool_call_id": call["id"], "name": "files.read", "content": "Read."})
        talk.chat.add({"role": "assistant", "content": ""})
        talk.chat.add({"role": "user", "content": "Go on."})
        await talk.send()
    (request,) = talk.requests
    assert all(json.dumps(request.body).count(json.dumps(given)) == 2 for given, _, _ in past_calls(request.body))


ODATA = record(
    **{"$filter": TEXT, "by": {"type": "array", "items": {"$ref": "#/$defs/By"}}, "data": {"type": "object"}}
)
ODATA |= {"required": ["$filter"], "$defs": {"By": record(**{"@field": TEXT})}}
DATA = {"_filter": 1, "$filter": 2, "_field": 3}
MEANT = {"$filter": "open", "by": [{"@field": "age"}], "data": DATA}


@every_provider
async def test_no_suite_or_record_sees_an_adapted_name(provider, tmp_path):
    def follow_the_schema(body):
        ((name, schema),) = functions(body)
        first, by, data = schema["properties"]
        item = schema["properties"][by]["items"]
        (field,) = (item if "properties" in item else schema["$defs"]["By"])["properties"]
        assert schema["required"] == [first]
        written.append((name, {first: "open", by: [{field: "age"}], data: DATA}))
        return {} if list(past_calls(body)) else {"calls": [(name, json.dumps(written[0][1]))], "thought": "Hm."}

    def search(db, arguments):
        db["asked"]["last"] = arguments
        return "Found."

    written, settings = [], dict(PROVIDERS[provider][1])
    task = rollmill.Task(id="t", prompt="Search.", solution=[rollmill.call("crm.search", **MEANT)])
    tools = [rollmill.Tool("crm.search", "Search.", ODATA, search)]
    suite = rollmill.Suite(name="crm", state={"asked": {}}, tools=tools, tasks=[task])
    async with serving(strict(provider, follow_the_schema)) as server:
        sweep = {"suites": [suite], "agent": settings.pop("name"), "run": {"workers": 0}}
        sweep["endpoints"] = {"e": {"base_url": server.url, **settings}}
        run = await rollmill.run_async(sweep, out=tmp_path, quiet=True)
    (row,) = run.trials.to_table().to_pylist()
    (call,) = json.loads(row["messages"])[1]["tool_calls"]
    assert (row["passed"], call["function"]["name"]) == (True, "crm.search")
    assert json.loads(call["function"]["arguments"]) == MEANT
    assert b"crm_search" not in row["record"] and b'"_field": "age"' not in row["record"]
    assert [call[1:] for call in past_calls(server.requests[1].body)] == written[:1] and len(server.requests) == 2


async def test_broken_arguments_of_a_renamed_tool_stay_as_written():
    script = strict("anthropic", lambda body: {"calls": [("a_b", '{"_filter": ')]})
    async with talking(script, prompt=Prompt((), [tool("a.b", **ODATA)]), **PROVIDERS["anthropic"][1]) as talk:
        assert (await talk.send()).calls == [ToolCall("id0", "a.b", '{"_filter": ')]


@every_provider
async def test_an_ordinary_tool_goes_out_as_it_is(provider):
    async with talking(strict(provider), **PROVIDERS[provider][1]) as talk:
        await talk.send()
    assert json.dumps(functions(talk.requests[0].body)) == json.dumps(functions({"tools": [WEATHER]}))


def bundled(use, needs=None, **options):
    reason = {
        "THINKINGBOX_DATA": "needs a checkout of thinkingbox-data in $THINKINGBOX_DATA",
        "AUTOMATIONBENCH_CHECKOUT": "needs AUTOMATIONBENCH_CHECKOUT, a checkout of AutomationBench 1.0.5",
    }.get(needs, "")
    skip = pytest.mark.skipif(bool(needs) and not os.environ.get(needs), reason=reason)
    return pytest.param(use, options | ({"path": os.environ.get(needs)} if needs else {}), marks=skip, id=use)


@pytest.mark.parametrize(
    ("use", "options"),
    [
        bundled("starter"),
        *(bundled("office", toolset=toolset, limit=6) for toolset in ("api", "direct")),
        *(bundled("tau-bench", domain=domain) for domain in ("airline", "retail")),
        bundled("thinkingbox", "THINKINGBOX_DATA", framework=os.environ.get("THINKINGBOX_FRAMEWORK")),
        *(
            bundled("automationbench", "AUTOMATIONBENCH_CHECKOUT", toolset=toolset)
            for toolset in ("api", "zapier", "limited_zapier")
        ),
    ],
)
async def test_every_bundled_suites_tools_pass_every_providers_rules(use, options, benchmark_data):
    if use == "tau-bench":
        benchmark_data(use)
    suite, tools = load_suite(resolve_ref(use, options)), {}
    for task_id in suite.task_ids if "path" in options or use == "office" else suite.task_ids[:1]:
        env = await suite.open_async(task_id, TrialContext(0, Scripted("Hello."), Scripted()))
        prompt, _ = await env.reset()
        await env.close()
        tools[msgspec.json.encode(prompt.tools, enc_hook=dict)] = prompt
    for provider, (_, settings) in PROVIDERS.items():
        async with talking(strict(provider), **settings) as talk:
            for prompt in tools.values():
                talk.chat = talk.client.chat(prompt)
                talk.chat.add({"role": "user", "content": "Hello."})
                assert (await talk.send()).text == "Fine."
        assert len(talk.requests) == len(tools) and all(functions(request.body) for request in talk.requests)


@pytest.mark.parametrize("calls_kept", [0, 1, 2])
async def test_claudes_history_never_ends_in_thinking(calls_kept):
    def thought(text):
        return {"type": "thinking", "thinking": text, "signature": "sealed"}

    use = {"type": "tool_use"}
    native = [thought("A"), use, thought("B"), {"type": "text", "text": "And"}, use, thought("C")]
    calls = [ToolCall(f"id{at}", "get_weather", "{}") for at in range(calls_kept)]
    async with talking(strict("anthropic"), **PROVIDERS["anthropic"][1]) as talk:
        talk.chat.add_turn(Turn("And", calls, "stop", Usage(), native=native))
        await talk.send()
    kinds = [block["type"] for block in talk.requests[0].body["messages"][1]["content"]]
    assert not calls_kept or kinds == [block["type"] for block in native[: 3 * calls_kept - 1]]


async def test_claude_is_told_to_drop_thinking_that_an_edited_history_no_longer_fits():
    def bound(request):
        binding = request.body.get("thinking", {}).get("block_binding")
        if binding == {"prefix_mismatch_behavior": "drop_block"} and "binding" in request.headers["anthropic-beta"]:
            return stream(sse(anthropic_events(Saying())))
        message = "messages.1.content.0: Invalid `signature` in `thinking` block. The block is bound to a different "
        return response(400, {"error": {"message": message + "conversation."}})

    async with talking(bound, **PROVIDERS["anthropic"][1]) as talk:
        assert [(await talk.send()).text for _ in range(2)] == ["Fine."] * 2
    assert len(talk.requests) == 3


async def test_mistrals_thinking_goes_back_in_its_own_form():
    def thinking(text, **more):
        return {"type": "thinking", "thinking": [{"type": "text", "text": text}], **more}

    parts = [[thinking("H")], [thinking("m.", signature="sealed")], "Fine."]
    body = sse([*(chat_chunk({"content": part}) for part in parts), chat_chunk({}, "stop")])
    async with talking(stream(body), strict("mistral"), **PROVIDERS["mistral"][1]) as talk:
        turn = await talk.send()
        talk.chat.add_turn(msgspec.msgpack.decode(msgspec.msgpack.encode(turn), type=Turn))
        await talk.send()
    assert (turn.text, turn.reasoning) == ("Fine.", "Hm.")
    sent = talk.requests[1].body
    assert sent["messages"][-1]["content"] == [thinking("Hm.", signature="sealed"), {"type": "text", "text": "Fine."}]
    assert "random_seed" in sent


@pytest.mark.parametrize("reason", ["function_call_filter: MALFORMED_FUNCTION_CALL", "malformed_function_call"])
async def test_a_call_that_gemini_could_not_parse_is_a_broken_call_and_not_an_answer(reason, tmp_path):
    malformed = sse([chat_chunk({}, reason, usage={"prompt_tokens": 9, "completion_tokens": 0}), "[DONE]"])
    async with serving(stream(malformed), strict("gemini")) as server:
        endpoints = {"e": {"base_url": server.url, "server": "gemini"}}
        sweep = {"suites": [{"use": "starter", "limit": 1}], "agent": "gemini-3.8-flash", "endpoints": endpoints}
        run = await rollmill.run_async(sweep | {"run": {"workers": 0}}, out=tmp_path, quiet=True)
    (row,) = run.trials.to_table().to_pylist()
    assert (row["steps"], row["tool_errors"], len(server.requests)) == (2, 1, 2)
    assert "not a valid JSON object" in server.requests[1].body["messages"][-1]["content"]


@pytest.mark.parametrize("reason", ["content_filter: RECITATION", "RECITATION", "prohibited_content"])
async def test_geminis_filters_are_refusals(reason):
    async with talking(stream(sse([chat_chunk({}, reason), "[DONE]"])), server="gemini") as talk:
        assert (await talk.send()).finish == "refusal"


@pytest.mark.parametrize(
    ("settings", "path", "target"),
    [
        ({"server": "bedrock"}, "/anthropic", "/anthropic/v1/messages"),
        (
            {"server": "vertex"},
            "/v1/projects/p/locations/global",
            "/v1/projects/p/locations/global/publishers/anthropic/models/claude-sonnet-5-5:streamRawPredict",
        ),
    ],
)
async def test_claude_on_other_clouds(settings, path, target):
    fine = stream(body_of("anthropic"))
    async with talking(fine, api="anthropic", name="claude-sonnet-5-5", path=path, key="t", **settings) as talk:
        await talk.send()
    (request,) = talk.requests
    assert (request.target, request.headers["authorization"], request.headers.get("x-api-key")) == (
        target,
        "Bearer t",
        None,
    )
    vertex = settings["server"] == "vertex"
    assert (request.body.get("anthropic_version"), "model" in request.body) == (
        ("vertex-2023-10-16", False) if vertex else (None, True)
    )
