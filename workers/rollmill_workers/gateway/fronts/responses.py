"""OpenAI's Responses API. Nothing is stored, so each request must hold the whole conversation."""

import time
from collections.abc import Iterable, Iterator
from itertools import count

from rollmill_envs.protocol import Message
from rollmill_workers.gateway.fronts import front
from rollmill_workers.gateway.fronts.front import Asked, Front, Json, Refusal, string, unsupported
from rollmill_workers.models.turn import Turn, call_as_dict

_UNFINISHED = {"length": "max_output_tokens", "refusal": "content_filter"}


class ResponsesFront(Front):
    api = "openai-responses"
    fields = frozenset({
        "conversation", "include", "input", "instructions", "max_output_tokens", "parallel_tool_calls",
        "previous_response_id", "reasoning", "text",
    })  # fmt: skip

    def __init__(self, model: str) -> None:
        super().__init__(model)
        self._numbers = count()

    def read(self, body: Json) -> Asked:
        for name in front.only(body, "previous_response_id", "conversation"):
            raise unsupported(f"`{name}`", front.SEND_ALL)
        for wanted in set(body.get("include") or ()) - {"reasoning.encrypted_content"}:
            raise unsupported(f"`{wanted}` in `include`")
        reasoning, text = body.get("reasoning") or {}, body.get("text") or {}
        front.refuse_others("reasoning", reasoning, "effort", "summary", "generate_summary", "context")
        front.refuse_others("text", text, "format", "verbosity")
        system = [front.spoken("system", string(body["instructions"]))] if body.get("instructions") else []
        items = [front.spoken("user", body["input"])] if isinstance(body["input"], str) else body["input"]
        return Asked(
            self.api,
            system + _messages(items),
            [front.function_tool(tool["type"], tool) for tool in body.get("tools") or ()],
            {
                "max_tokens": body.get("max_output_tokens"),
                "reasoning_effort": reasoning.get("effort"),
                "parallel_tool_calls": body.get("parallel_tool_calls"),
            },
            front.openai_tool_choice(body.get("tool_choice")),
            front.reply_schema(text.get("format")),
            verbosity=text.get("verbosity"),
        )

    def document(self, turn: Turn) -> Json:
        output: list[Json] = []
        if turn.reasoning:
            summary = [{"type": "summary_text", "text": turn.reasoning}]
            output.append({"type": "reasoning", "id": f"rs_{self.id}", "summary": summary})
        if turn.text or not turn.calls:
            content = [{"type": "output_text", "text": turn.text, "annotations": [], "logprobs": []}]
            message = {"type": "message", "id": f"msg_{self.id}", "role": "assistant", "status": "completed"}
            output.append(message | {"content": content})
        for number, call in enumerate(turn.calls):
            made = {"type": "function_call", "id": f"fc_{self.id}{number}", "status": "completed"}
            output.append(made | {"call_id": call.id, "name": call.name, "arguments": call.arguments})
        usage, reason = turn.usage, _UNFINISHED.get(turn.finish)
        counts = {
            "input_tokens": usage.input or 0,
            "output_tokens": usage.output or 0,
            "total_tokens": (usage.input or 0) + (usage.output or 0),
            "input_tokens_details": {"cached_tokens": usage.cached or 0, "cache_write_tokens": usage.cache_write or 0},
            "output_tokens_details": {"reasoning_tokens": usage.reasoning or 0},
        }
        ending = {"output": output, "usage": counts, "incomplete_details": reason and {"reason": reason}}
        return self._response("incomplete" if reason else "completed") | ending

    def opening(self) -> bytes:
        return self._numbered([{"type": "response.created", "response": self._response("in_progress")}])

    def keep_alive(self) -> bytes:
        return self._numbered([{"type": "response.in_progress", "response": self._response("in_progress")}])

    def events(self, turn: Turn) -> bytes:
        response = self.document(turn)
        items = (
            event | {"output_index": at} for at, item in enumerate(response["output"]) for event in _stream_events(item)
        )
        return self._numbered([*items, {"type": f"response.{response['status']}", "response": response}])

    def error_event(self, refusal: Refusal) -> bytes:
        # The SDK raises for the inner `error` alone, and the API's own form has the fields outside it.
        details = self.error(refusal)
        return self._numbered([details["error"] | details | {"type": "error"}])

    def _numbered(self, events: Iterable[Json]) -> bytes:
        return front.named_events(event | {"sequence_number": next(self._numbers)} for event in events)

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": int(time.time()),
            "status": status,
            "model": self.model,
            "output": [],
            "error": None,
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
        }


def _messages(items: Iterable[Json]) -> list[Message]:
    """The items of one reply become one message. Its reasoning is taken from the record."""
    messages: list[Message] = []
    for item in items:
        kind = item.get("type") or "message"
        reply = messages[-1] if messages and messages[-1]["role"] == "assistant" else None
        if kind == "function_call":
            call = call_as_dict(string(item["call_id"]), string(item["name"]), string(item.get("arguments") or "{}"))
            if reply is None:
                messages.append(front.assistant("", [call]))
            else:
                reply |= front.assistant(reply["content"], [*reply.get("tool_calls", ()), call])
        elif kind == "function_call_output":
            messages.append(front.tool_result(item["call_id"], front.content_of(item["output"])))
        elif kind == "message":
            message = front.said(front.role_of(item), item["content"])
            if message["role"] == "assistant" and reply and reply["content"] is None:
                reply["content"] = message["content"] or None
            else:
                messages.append(message)
        elif kind != "reasoning":
            raise unsupported(f"an input item of the type `{kind}`", front.SEND_ALL * (kind == "item_reference"))
    return messages


def _stream_events(item: Json) -> Iterator[Json]:
    """The events in which an item would have been streamed."""
    own: Json = {"item_id": item["id"]}
    if item["type"] == "function_call":
        yield {"type": "response.output_item.added", "item": item | {"arguments": "", "status": "in_progress"}}
        yield own | {"type": "response.function_call_arguments.delta", "delta": item["arguments"]}
        yield own | {"type": "response.function_call_arguments.done"} | front.only(item, "name", "arguments")
    else:
        spoken = item["type"] == "message"
        field, part_kind, text_kind = (
            ("content", "content_part", "output_text")
            if spoken
            else ("summary", "reasoning_summary_part", "reasoning_summary_text")
        )
        [part] = item[field]
        own |= {f"{field}_index": 0}
        text: Json = own | ({"logprobs": []} if spoken else {})
        yield {"type": "response.output_item.added", "item": item | {field: []}}
        yield own | {"type": f"response.{part_kind}.added", "part": part | {"text": ""}}
        yield text | {"type": f"response.{text_kind}.delta", "delta": part["text"]}
        yield text | {"type": f"response.{text_kind}.done", "text": part["text"]}
        yield own | {"type": f"response.{part_kind}.done", "part": part}
    yield {"type": "response.output_item.done", "item": item}
