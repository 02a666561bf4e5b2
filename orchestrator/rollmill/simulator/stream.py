"""A reply as the server-sent events of OpenAI chat, one token an event."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import orjson

from rollmill.simulator import template
from rollmill.simulator.request import Reply, Request

_CHARACTERS_PER_TOKEN = 4
_CACHE_BLOCK = 128

_Piece = tuple[dict[str, Any], list[int]]
"""A delta, and its ids in the byte-level template."""


@dataclass(frozen=True, slots=True)
class Stream:
    events: list[bytes]
    input_tokens: int
    output_tokens: int


def event(payload: object) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(payload)


def stream_of(request: Request, reply: Reply) -> Stream:
    body = request.body
    head = {"id": "chatcmpl-simulated", "object": "chat.completion.chunk", "created": 0, "model": body.model}
    before_choice, after_choice = event({**head, "choices": [None]}).rsplit(b"null", 1)
    opening = {**head, "choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}]}
    input_tokens = request.size // _CHARACTERS_PER_TOKEN
    if body.return_token_ids:
        opening["prompt_token_ids"] = prompt_ids = template.prompt_ids(body)
        input_tokens = len(prompt_ids)

    def choice_event(delta: dict[str, Any], ids: list[int], finish: str | None = None) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        if body.return_token_ids:
            choice["token_ids"] = ids
        if body.logprobs:
            counted = ids if body.return_token_ids else ids[:1]
            choice["logprobs"] = {"content": [_logprob_entry(token_id) for token_id in counted]}
        return before_choice + orjson.dumps(choice) + after_choice

    events, output_tokens = [event(opening)], 0
    limit = body.max_completion_tokens or body.max_tokens
    for delta, ids in _pieces(reply, request.turn):
        tokens = len(ids) if body.return_token_ids else 1
        if limit and output_tokens + tokens > limit:
            events.append(choice_event({}, [], "length"))
            break
        output_tokens += tokens
        events.append(choice_event(delta, ids, None if delta else "tool_calls" if reply.calls else "stop"))

    usage = {
        "prompt_tokens": input_tokens,
        "completion_tokens": output_tokens,
        "total_tokens": input_tokens + output_tokens,
        "prompt_tokens_details": {"cached_tokens": _cached_tokens(request, input_tokens)},
    }
    events += event({**head, "choices": [], "usage": usage}), b"data: [DONE]\n\n"
    return Stream(events, input_tokens, output_tokens)


def _pieces(reply: Reply, turn: int) -> Iterator[_Piece]:
    for text in _tokens(reply.text):
        yield {"content": text}, list(text.encode())
    for index, call in enumerate(reply.calls):
        function = {"name": call.name, "arguments": ""}
        start = {"index": index, "id": f"call_{turn}_{index}", "type": "function", "function": function}
        yield {"tool_calls": [start]}, [template.CALL, *call.name.encode(), template.ARGUMENTS]
        for text in _tokens(call.arguments):
            yield {"tool_calls": [{"index": index, "function": {"arguments": text}}]}, list(text.encode())
    yield {}, [template.END]


def _tokens(text: str) -> list[str]:
    return [text[start : start + _CHARACTERS_PER_TOKEN] for start in range(0, len(text), _CHARACTERS_PER_TOKEN)]


def _logprob_entry(token_id: int) -> dict[str, Any]:
    return {"token": f"token_id:{token_id}", "logprob": template.logprob(token_id), "bytes": None, "top_logprobs": []}


def _cached_tokens(request: Request, input_tokens: int) -> int:
    """From the second turn on, all but the last exchange is a cached prefix, in whole blocks."""
    if not request.turn:
        return 0
    fresh = sum(len(message.text) for message in request.body.messages[-2:])
    cached = max(0, input_tokens - input_tokens * fresh // request.size - 1)
    return cached - cached % _CACHE_BLOCK
