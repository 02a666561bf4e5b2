"""The official SDKs against the gateway, whichever API the arm's endpoint speaks."""

import asyncio
import json
from itertools import product

import anthropic
import openai
import pytest

from tests.support.api_streams import EVENTS
from tests.support.gateway import says, sweeping
from tests.support.scripted_http import WEATHER, response

pytestmark = pytest.mark.filterwarnings("ignore::rollmill.IncompleteRunWarning")

FUNCTION = WEATHER["function"]
CALLS = [("get_weather", '{ "city":  "Ås" }'), ("get_weather", '{"city": "Bo"}')]
TOO_LONG = response(400, {"error": {"message": "prompt is too long: 9 tokens > 8 maximum context length"}})


class Chat:
    """Each client gives (text, reasoning, calls, tokens in and out, whether it was cut), and answers the calls."""

    def __init__(self, gateway):
        self.sdk = openai.AsyncOpenAI(base_url=gateway.base_url, api_key=gateway.api_key, http_client=HTTP["openai"])
        self.history = [{"role": "developer", "content": "Be kind."}, {"role": "user", "content": "Weather?"}]

    async def ask(self, streamed, **more):
        asked = {"model": "other", "messages": self.history, "tools": [WEATHER], **more}
        if streamed:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            usage = {"include_usage": True}
            async for chunk in await self.sdk.chat.completions.create(**asked, stream=True, stream_options=usage):
                state.handle_chunk(chunk)
            reply = state.current_completion_snapshot
        else:
            reply = await self.sdk.chat.completions.create(**asked)
            type(reply).model_validate(reply.to_dict())
        message, calls = reply.choices[0].message, reply.choices[0].message.tool_calls or []
        rewritten = [
            {"id": c.id, "type": "function", "function": {"name": c.function.name, "arguments": text}}
            for c in calls
            for text in [json.dumps(json.loads(c.function.arguments))]
        ]
        self.history.append({"role": "assistant", "content": message.content, "tool_calls": rewritten})
        self.history += [{"role": "tool", "tool_call_id": call.id, "content": "Sunny"} for call in calls]
        made = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
        counts, cut = (reply.usage.prompt_tokens, reply.usage.completion_tokens), reply.choices[0].finish_reason
        return message.content, getattr(message, "reasoning_content", ""), made, counts, cut == "length"


class Responses(Chat):
    async def ask(self, streamed, **more):
        asked = {"model": "other", "input": self.history, "tools": [{"type": "function", **FUNCTION}], **more}
        if streamed:
            async with self.sdk.responses.stream(**asked) as events:
                seen = [event async for event in events]
            reply = seen[-1].response
            assert "".join(e.delta for e in seen if e.type == "response.output_text.delta") == reply.output_text
        else:
            reply = await self.sdk.responses.create(**asked)
            type(reply).model_validate(reply.to_dict())
        calls = [item for item in reply.output if item.type == "function_call"]
        self.history += [item.to_dict(warnings=False) for item in reply.output]
        self.history += [{"type": "function_call_output", "call_id": c.call_id, "output": "Sunny"} for c in calls]
        thought = "".join(item.summary[0].text for item in reply.output if item.type == "reasoning")
        made = [(call.name, json.loads(call.arguments)) for call in calls]
        counts = reply.usage.input_tokens, reply.usage.output_tokens
        return reply.output_text, thought, made, counts, reply.status == "incomplete"


class Messages:
    def __init__(self, gateway):
        self.sdk = anthropic.AsyncAnthropic(
            base_url=gateway.base_url, api_key=gateway.api_key, http_client=HTTP["anthropic"]
        )
        self.history = [{"role": "user", "content": "Weather?"}]

    async def ask(self, streamed, **more):
        tool = {"name": FUNCTION["name"], "input_schema": FUNCTION["parameters"]}
        asked = {"model": "other", "max_tokens": 99, "system": "Be kind.", "messages": self.history, "tools": [tool]}
        if streamed:
            async with self.sdk.messages.stream(**asked | more) as events:
                reply = await events.get_final_message()
        else:
            reply = await self.sdk.messages.create(**asked | more)
            type(reply).model_validate(reply.to_dict())
        text, thought, calls = ([b for b in reply.content if b.type == t] for t in ("text", "thinking", "tool_use"))
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": "Sunny"} for call in calls]
        self.history += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
        usage = reply.usage
        counts = usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens
        made, cut = [(call.name, call.input) for call in calls], reply.stop_reason == "max_tokens"
        return text[0].text, "".join(b.thinking for b in thought), made, (counts, usage.output_tokens), cut


CLIENTS = {"openai-chat": Chat, "openai-responses": Responses, "anthropic": Messages}
HTTP = {}


@pytest.fixture(autouse=True)
async def _shared_connections():
    """Without certificates to load, which take longer than a test."""
    async with (
        openai.DefaultAsyncHttpxClient(verify=False) as HTTP["openai"],
        anthropic.DefaultAsyncHttpxClient(verify=False) as HTTP["anthropic"],
    ):
        yield


@pytest.mark.parametrize(("spoken", "api"), list(product(CLIENTS, EVENTS)))
async def test_an_sdk_reads_tools_reasoning_and_errors_and_the_provider_gets_its_reasoning_back(tmp_path, spoken, api):
    read = []

    async def agent(trial):
        for streamed in (False, True):
            client = CLIENTS[spoken](trial.gateway)
            read.extend([await client.ask(streamed), await client.ask(streamed)])
            with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match="prompt is too long"):
                await client.ask(streamed)

    scripts = [says(api, text="Let me see.", thought="Hm.", calls=CALLS), says(api, text="Sun", cut_off=True), TOO_LONG]
    async with sweeping(tmp_path, *scripts * 2, api=api) as (run, requests):
        [row] = await run(strategy=agent, max_tokens=50)

    calls = [("get_weather", {"city": "Ås"}), ("get_weather", {"city": "Bo"})]
    assert not row["traceback"]
    assert read == [("Let me see.", "Hm.", calls, (100, 20), False), ("Sun", "", [], (100, 20), True)] * 2
    assert (row["input_tokens"], row["output_tokens"], row["cost_usd"]) == (400, 80, pytest.approx(560e-6))
    for request in requests[1::3]:
        sent = json.dumps(request.body)
        assert request.body["model"] == "m" and 50 in request.body.values() and "Be kind." in sent
        assert sent.count("Sunny") == 2 and ("Hm." if api == "openai-chat" else "sealed") in sent


SCHEMA = {"type": "object", "properties": {}}
FORCED = {
    "openai-chat": {
        "tool_choice": {"type": "function", "function": {"name": "get_weather"}},
        "response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": SCHEMA}},
    },
    "openai-responses": {
        "tool_choice": {"type": "function", "name": "get_weather"},
        "text": {"format": {"type": "json_schema", "name": "reply", "schema": SCHEMA}},
    },
    "anthropic": {
        "tool_choice": {"type": "tool", "name": "get_weather"},
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
    },
}


@pytest.mark.parametrize("api", EVENTS)
async def test_a_forced_tool_and_a_schema_are_translated_and_the_arms_sampling_wins(tmp_path, api):
    async def agent(trial):
        for spoken, client in CLIENTS.items():
            await client(trial.gateway).ask(False, **FORCED[spoken], extra_body={"temperature": 0.9, "top_p": 0.5})

    async with sweeping(tmp_path, api=api) as (run, requests):
        await run(strategy=agent, temperature=0)
    expected = FORCED[api] | {"temperature": 0, "top_p": 0.5}
    assert [{name: request.body[name] for name in expected} for request in requests] == [expected] * 3


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
UNTRANSLATABLE = [
    (Chat, {"n": 2}, "`n`"),
    (Chat, {"logprobs": True}, "`logprobs`"),
    (Chat, {"stop": ["END"]}, "`stop` to an endpoint of the API openai-responses"),
    (Chat, {"frequency_penalty": 1}, "`frequency_penalty`"),
    (Chat, {"messages": IMAGE}, "base64 `data:` URL"),
    (Chat, {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "`input_audio`"),
    (Chat, {"temperature": -1}, "`temperature`"),
    (Chat, {"messages": [{"content": "Who?"}]}, "'role'"),
    (Responses, {"previous_response_id": "r"}, "`previous_response_id`"),
    (Responses, {"tools": [{"type": "web_search"}]}, "`web_search`"),
    (Messages, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "`bash_20250124`"),
    (Messages, {"extra_body": {"top_k": 3}}, "`top_k`"),
]


async def test_what_cannot_be_translated_is_refused_by_name_and_costs_nothing(tmp_path):
    async def agent(trial):
        for client, fields, name in UNTRANSLATABLE:
            with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match=name):
                await client(trial.gateway).ask(False, **fields)
        await Chat(trial.gateway).ask(False, n=1, seed=3, user="me", presence_penalty=0)

    async with sweeping(tmp_path, api="openai-responses") as (run, requests):
        [row] = await run(strategy=agent)
    assert (row["traceback"], row["steps"], len(requests)) == (None, 1, 1)


@pytest.mark.parametrize("caught", [False, True])
async def test_an_agent_that_a_refusal_stopped_gets_no_score(tmp_path, caught):
    async def agent(trial):
        try:
            await Chat(trial.gateway).ask(False, n=2)
        except openai.BadRequestError:
            if not caught:
                raise
        return "Sorry."

    async with sweeping(tmp_path) as (run, _):
        rows = await run(strategy=agent)
    assert rows and all(row["kind"] == "agent" and "`n`" in row["error"] for row in rows)


@pytest.mark.parametrize("streamed", [False, True])
async def test_an_overflow_that_comes_after_a_long_wait_still_reaches_the_client(tmp_path, streamed):
    async def agent(trial):
        client = Chat(trial.gateway)
        stated = {"x-stainless-read-timeout": "0.15"}
        with pytest.raises(openai.APIError, match="prompt is too long") as raised:
            await client.ask(streamed, extra_headers=stated)
        raise raised.value

    async with sweeping(tmp_path, [0.2, *TOO_LONG], says()) as (run, requests):
        [row] = await run(strategy=agent)
    assert (row["stop_reason"], len(requests)) == ("context_overflow", 1)


async def test_clients_are_kept_from_giving_up_on_a_call_that_outlasts_their_time_limit(tmp_path):
    async def ask(client, streamed):
        client.sdk.timeout, client.sdk.max_retries = 1.5, 0
        return (await client.ask(streamed))[0]

    async def agent(trial):
        clients = [(kind(trial.gateway), streamed) for kind, streamed in product(CLIENTS.values(), [False, True])]
        for client, streamed in clients:  # the SDKs import much at their first call
            await client.ask(streamed)
        return " ".join(await asyncio.gather(*(ask(*pair) for pair in clients)))

    async with sweeping(tmp_path, *[says()] * 6, [1.8, *says()]) as (run, requests):
        [row] = await run(strategy=agent)
    assert (json.loads(row["messages"])[-1]["content"], len(requests)) == (" ".join(["Fine."] * 6), 12)
