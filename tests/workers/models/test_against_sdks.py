"""The official SDKs as the reference for reading streams and for writing requests."""

import asyncio
import json
from collections.abc import Iterator
from functools import cache
from itertools import pairwise

import anthropic
import httpx2
import msgspec
import openai
import pytest
from anthropic.types.message_create_params import MessageCreateParamsStreaming
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from pydantic import ConfigDict, TypeAdapter

from rollmill_envs.protocol import Prompt
from rollmill_workers.models.turn import Turn
from tests.support.api_streams import EVENTS, Said, body_of, sse
from tests.support.scripted_http import END, STREAM_HEAD, WEATHER, answer, chunk, stream, talking

texts = st.text(st.sampled_from('ab é🦜\u2028\n\r"\\:{') | st.characters(codec="utf-8"), max_size=12)
arguments = st.dictionaries(texts, texts | st.integers(-9, 9), max_size=2).map(
    lambda value: json.dumps(value, ensure_ascii=False)
)
replies = st.builds(
    Said,
    text=texts | st.just("\n\ndata: [DONE]\n\n"),
    calls=st.lists(st.tuples(st.sampled_from(["get_weather", "other"]), arguments), max_size=3),
    thought=texts,
    piece=st.integers(1, 9),
)
styles = st.fixed_dictionaries(
    {"newline": st.sampled_from(["\n", "\r\n", "\r"]), "space": st.sampled_from([" ", ""])}
    | dict.fromkeys(["comments", "escaped", "multiline"], st.booleans())
)


def sdk(make, blocks):
    def reply(request):
        return httpx2.Response(200, headers={"Content-Type": "text/event-stream"}, content=iter(blocks))

    http = httpx2.Client(transport=httpx2.MockTransport(reply))
    return make(api_key="k", base_url="http://127.0.0.1", http_client=http)


def chat_by_sdk(blocks):
    with sdk(openai.OpenAI, blocks).chat.completions.stream(model="m", messages=[]) as events:
        final = events.get_final_completion()
    message, usage = final.choices[0].message, final.usage
    calls = [(c.id, c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()]
    counts = usage.prompt_tokens, usage.completion_tokens, usage.prompt_tokens_details.cached_tokens
    return message.content or "", calls, getattr(message, "reasoning_content", None), counts, final.model


def responses_by_sdk(blocks):
    with sdk(openai.OpenAI, blocks).responses.stream(model="m", input="") as events:
        final = events.get_final_response()
    calls = [(i.call_id, i.name, json.loads(i.arguments)) for i in final.output if i.type == "function_call"]
    thought = next((item.summary[0].text for item in final.output if item.type == "reasoning"), None)
    counts = final.usage.input_tokens, final.usage.output_tokens, final.usage.input_tokens_details.cached_tokens
    return final.output_text, calls, thought, counts, final.model


def anthropic_by_sdk(blocks):
    with sdk(anthropic.Anthropic, blocks).messages.stream(model="m", messages=[], max_tokens=9) as events:
        final = events.get_final_message()
    text = "".join(block.text for block in final.content if block.type == "text")
    calls = [(block.id, block.name, block.input) for block in final.content if block.type == "tool_use"]
    thought = next((block.thinking for block in final.content if block.type == "thinking"), None)
    usage = final.usage
    read = usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens
    return text, calls, thought, (read, usage.output_tokens, usage.cache_read_input_tokens), final.model


BY_SDK = {"openai-chat": chat_by_sdk, "openai-responses": responses_by_sdk, "anthropic": anthropic_by_sdk}


@pytest.mark.parametrize("api", EVENTS)
@settings(max_examples=40)
@given(said=replies, style=styles, random=st.randoms(use_true_random=True), cuts=st.sampled_from([0, 5, 150]))
def test_the_sdk_and_we_read_the_same_turn_however_it_is_split(api, said, style, random, cuts):
    body = sse(EVENTS[api](said), **style)
    edges = [0, *sorted(random.sample(range(1, len(body)), cuts)), len(body)]
    blocks = [body[start:end] for start, end in pairwise(edges)]
    # The pauses let the client read each block before the next is written.
    script = [STREAM_HEAD, *(step for block in blocks for step in (chunk(block), 0, 0)), END]
    turn = asyncio.run(answer(script, api=api))
    calls = [(call.id, call.name, json.loads(call.arguments)) for call in turn.calls]
    counts = turn.usage.input, turn.usage.output, turn.usage.cached
    assert (turn.text, calls, turn.reasoning, counts, turn.model) == BY_SDK[api](blocks)
    assert turn.text == said.text


@cache
def request_type(api):
    shape = {
        "openai-chat": CompletionCreateParamsStreaming,
        "openai-responses": ResponseCreateParamsStreaming,
        "anthropic": MessageCreateParamsStreaming,
    }[api]
    return TypeAdapter(list[shape], config=ConfigDict(arbitrary_types_allowed=True))


def consumed(value):
    """The SDKs' Iterable fields are validated only as they are read."""
    if isinstance(value, dict):
        return {name: consumed(item) for name, item in value.items()}
    return [consumed(item) for item in value] if isinstance(value, list | Iterator) else value


@pytest.mark.parametrize("api", EVENTS)
async def test_requests_are_valid_by_the_sdks_types(api):
    calls = [("get_weather", '{"city": "Oslo"}'), ("get_weather", '{"ci')]
    thought = "" if api == "openai-chat" else "Hm."  # Only other servers send, and so get back, a chat's reasoning.
    scripts = [body_of(api, calls=calls, thought=thought), body_of(api, text=""), body_of(api)]
    sampling = {"reasoning_effort": "low", "parallel_tool_calls": False}
    prompt = Prompt(("One.", "Two."), (WEATHER, {"type": "function", "function": {"name": "bare"}}))
    server = None if api == "anthropic" else "openai"
    async with talking(*map(stream, scripts), api=api, prompt=prompt, sampling=sampling, server=server) as talk:
        for _ in scripts:
            turn = msgspec.msgpack.decode(msgspec.msgpack.encode(await talk.send()), type=Turn)
            talk.chat.add_turn(turn)
            for call in turn.calls:
                talk.chat.add({"role": "tool", "tool_call_id": call.id, "content": "Sunny"})
            talk.chat.add({"role": "user", "content": "More"})
        talk.chat.add({"role": "assistant", "content": "Scripted"})
        talk.chat.add({"role": "user", "content": ""})
        await talk.send()
    bodies = [request.body for request in talk.requests]
    # Validation drops fields that the types lack, so equality shows that we send none.
    assert consumed(request_type(api).validate_python(bodies)) == bodies
