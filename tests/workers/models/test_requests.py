import gc
import json
import weakref

import msgspec
import pytest

from rollmill_envs.protocol import Prompt
from rollmill_workers.models.turn import CallError, Turn
from tests.support.api_streams import EVENTS, Said, body_of, chat_chunk, sse
from tests.support.scripted_http import KEY, PROMPT, caller, response, stream, talking

TWO_CALLS = [("get_weather", '{"city": "Oslo"}'), ("get_weather", '{"city": "Rome"}')]
FINE = stream(body_of("openai-chat"))
every_api = pytest.mark.parametrize("api", EVENTS)


async def history_after(body, *, keep=None, **settings):
    """The conversation sent next, after the turn has been journaled and its calls answered."""
    async with talking(stream(body), **settings) as talk:
        turn = msgspec.msgpack.decode(msgspec.msgpack.encode(await talk.send()), type=Turn)
        turn.calls = turn.calls[:keep]
        talk.chat.add_turn(turn)
        for call in turn.calls:
            talk.chat.add({"role": "tool", "tool_call_id": call.id, "content": "Sunny"})
        await talk.send()
    sent = talk.requests[-1].body
    return [item for item in sent.get("messages") or sent["input"] if item.get("role") != "system"][1:]


async def test_anthropic_thinking_goes_back_and_results_share_a_message():
    assistant, results = await history_after(body_of("anthropic", thought="Hm.", calls=TWO_CALLS), api="anthropic")
    assert assistant["content"][:3] == [
        {"type": "thinking", "thinking": "Hm.", "signature": "sealed"},
        {"type": "redacted_thinking", "data": "opaque"},
        {"type": "text", "text": "Fine."},
    ]
    assert [block["input"] for block in assistant["content"][3:]] == [{"city": "Oslo"}, {"city": "Rome"}]
    assert [block["tool_use_id"] for block in results["content"]] == ["id0", "id1"]


async def test_responses_items_go_back_whole_and_reasoning_never_alone():
    api = "openai-responses"
    items = await history_after(body_of(api, thought="Hm.", calls=TWO_CALLS), api=api)
    assert [item.get("id") for item in items] == ["rs", "msg", "fc0", "fc1", None, None]
    assert (items[0]["encrypted_content"], items[1]["phase"]) == ("sealed", "commentary")
    alone = await history_after(body_of(api, thought="Hm.", text="", cut_off=True), api=api)
    assert alone == [{"role": "assistant", "content": ""}]


@every_api
async def test_calls_that_the_loop_cut_leave_the_history(api):
    sent = json.dumps(await history_after(body_of(api, thought="Hm.", calls=TWO_CALLS), api=api, keep=1))
    assert "Oslo" in sent and "Hm." in sent and "Rome" not in sent and "id1" not in sent


@every_api
@pytest.mark.parametrize("broken", ['{"q": "zz', '["zz"]', '{"zz": NaN}', '{"zz": "\\ud83d"}', '{"zz":' * 5000])
async def test_broken_arguments_are_not_sent_back(api, broken):
    sent = json.dumps(await history_after(body_of(api, calls=[("get_weather", broken)], piece=9999), api=api))
    assert "zz" not in sent and "{}" in sent


async def test_gemini_calls_without_index_keep_their_signature():
    signature = {"google": {"thought_signature": "sealed"}}
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in "ab"]
    deltas = [{"tool_calls": [fragment]} for fragment in (calls[0], {"extra_content": signature}, calls[1])]
    assistant, *_ = await history_after(sse([*map(chat_chunk, deltas), chat_chunk({}, "stop")]), server="gemini")
    assert [(call["id"], call.get("extra_content")) for call in assistant["tool_calls"]] == [
        ("a", signature),
        ("b", None),
    ]


async def test_openrouter_reasoning_details_are_joined():
    text, sealed = {"type": "reasoning.text", "index": 0}, {"type": "reasoning.encrypted", "index": 0, "data": "x"}
    details = [text | {"text": "H"}, text | {"text": "m"}, text | {"signature": "s"}, sealed, sealed]
    chunks = [chat_chunk({"reasoning_details": [detail]}) for detail in details]
    (assistant,) = await history_after(sse([*chunks, chat_chunk({"content": "Hi"}, "stop")]))
    assert assistant["reasoning_details"] == [text | {"text": "Hm", "signature": "s"}, sealed, sealed]


@every_api
async def test_lone_surrogates_never_leave_or_arrive(api):
    body = sse(EVENTS[api](Said(text="\ud83e\udd9c \ud83d", thought="\udc00", piece=1)), escaped=True)
    async with talking(stream(body), api=api, opening="a\ud83d", prompt=Prompt(("b\udc00",))) as talk:
        turn = await talk.send(task_id="\ud800")
    assert (turn.text, turn.reasoning) == ("🦜 \ufffd", "\ufffd")
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(turn), type=Turn) == turn
    sent = json.dumps(talk.requests[0].body, ensure_ascii=False)
    assert "a\ufffd" in sent and "b\ufffd" in sent


async def test_prompts_are_encoded_once_and_not_kept():
    async with talking(FINE) as talk:
        prompt = Prompt(("For one task.",), PROMPT.tools)
        first, second = talk.client.chat(prompt), talk.client.chat(prompt)
        assert first.opening is second.opening and first.opening.tools is talk.chat.opening.tools
        gone = weakref.ref(prompt)
        del prompt
        gc.collect(0)
        assert gone() is None


async def test_seeds_differ_by_request_and_hold_on_a_retry():
    async with talking(FINE) as talk:
        for changes in ({}, {}, {"calls": 1}, {"seed": 2}, {"role": "user"}, {"repeat": 1}):
            await talk.send(**changes)
    seeds = [request.body["seed"] for request in talk.requests]
    assert seeds[0] == seeds[1] and len(set(seeds)) == 5


async def test_only_what_is_set_is_sent():
    async with talking(FINE, sampling={"send_seed": False, "extra_body": {"top_k": 3, "stream_options": None}}) as talk:
        await talk.send()
    assert set(talk.requests[0].body) == {"model", "stream", "top_k", "max_tokens", "tools", "messages"}


async def test_anthropic_caches_the_prompt_and_the_conversation():
    async with talking(stream(body_of("anthropic")), api="anthropic", prompt=Prompt(("One.", "Two."))) as talk:
        await talk.send()
    body = talk.requests[0].body
    assert [block["text"] for block in body["system"]] == ["One.", "Two."]
    assert body["cache_control"] == body["system"][1]["cache_control"] == {"type": "ephemeral"}


@pytest.mark.parametrize(
    ("api", "server", "path", "target", "header"),
    [
        ("openai-chat", None, "/v1/", "/v1/chat/completions", "authorization"),
        ("openai-chat", None, "/v1/chat/completions", "/v1/chat/completions", "authorization"),
        ("openai-chat", "vllm", "", "/v1/chat/completions", "authorization"),
        ("openai-chat", "azure", "", "/openai/v1/chat/completions", "api-key"),
        (
            "openai-chat",
            "azure",
            "?api-version=1",
            "/openai/deployments/model/chat/completions?api-version=1",
            "api-key",
        ),
        ("openai-responses", None, "/v1", "/v1/responses", "authorization"),
        ("anthropic", None, "", "/v1/messages", "x-api-key"),
        ("anthropic", None, "/v1", "/v1/messages", "x-api-key"),
    ],
)
async def test_urls_and_keys(api, server, path, target, header):
    async with talking(stream(body_of(api)), api=api, server=server, path=path, key=f"{KEY}\n") as talk:
        await talk.send()
    (request,) = talk.requests
    assert request.target == target and request.headers[header].endswith(KEY)
    assert "x-rollmill-trial" not in request.headers


async def test_the_simulated_model_is_told_the_trial():
    async with talking(FINE, path="/rollmill-simulated/v1") as talk:
        await talk.send(task_id="é\r\nX: 1")
    assert json.loads(talk.requests[0].headers["x-rollmill-trial"]) == ["s", "é\r\nX: 1", "a", 0, "agent", 1]


def refusing(field, message, api="openai-chat", when=bool):
    def script(request):
        refused = when(request.body.get(field))
        return response(400, {"error": {"message": message}}) if refused else stream(body_of(api))

    return script


@pytest.mark.parametrize(
    ("field", "message"),
    [
        (
            "max_tokens",
            "The maximum context length is 4096 tokens. You requested 16030 tokens (16000 in the completion).",
        ),
        (
            "max_tokens",
            "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead.",
        ),
        ("seed", 'Invalid JSON payload received. Unknown name "seed": Cannot find field.'),
        ("stream_options", "stream_options: Extra inputs are not permitted"),
    ],
)
async def test_a_refused_choice_of_ours_is_corrected_once(field, message):
    async with talking(refusing(field, message)) as talk:
        assert [(await talk.send()).text for _ in range(2)] == ["Fine.", "Fine."]
    assert len(talk.requests) == 3


@pytest.mark.parametrize(
    "message",
    [
        "max_tokens is too large: 16000. This model supports at most 8192 completion tokens.",
        "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]",
        "max_tokens: 16000 > 8192, which is the maximum allowed number of output tokens",
        "input length and `max_tokens` exceed context limit: 191808 + 16000 > 200000",
    ],
)
async def test_the_limit_is_lowered_to_what_the_server_allows(message):
    async with talking(refusing("max_tokens", message, "anthropic", lambda n: n > 8192), api="anthropic") as talk:
        assert (await talk.send()).text == "Fine."
    assert [request.body["max_tokens"] for request in talk.requests] == [16000, 8192]


async def test_a_refused_setting_of_the_users_is_not_dropped():
    async with talking(refusing("temperature", "Unsupported value: temperature"), sampling={"temperature": 1}) as talk:
        with pytest.raises(CallError, match="Unsupported value: temperature"):
            await talk.send()
    assert len(talk.requests) == 1


async def test_one_request_can_have_a_lower_limit():
    async with talking(FINE, sampling={"max_tokens": 100}) as talk:
        for max_output in (7, 500, None):
            await talk.client.send(talk.chat, caller(), talk.url, None, max_output)
    assert [request.body["max_tokens"] for request in talk.requests] == [7, 100, 100]
