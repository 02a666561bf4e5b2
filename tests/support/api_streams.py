"""One reply, written as each API streams it."""

import json
from dataclasses import dataclass, field


@dataclass
class Said:
    text: str = "Fine."
    calls: list = field(default_factory=list)
    """Pairs of a name and the arguments' text."""
    thought: str = ""
    cut_off: bool = False
    piece: int = 4
    """Characters in each delta."""

    def pieces(self, text):
        return [text[start : start + self.piece] for start in range(0, len(text), self.piece)]


def sse(events, *, newline="\n", space=" ", comments=False, escaped=False, multiline=False):
    lines = []
    for event in events:
        if comments:
            lines += [": keep-alive", ""]
        if isinstance(event, dict) and "type" in event:
            lines.append(f"event:{space}{event['type']}")
        data = event if isinstance(event, str) else json.dumps(event, ensure_ascii=escaped, indent=multiline or None)
        lines += [*(f"data:{space}{line}" for line in data.split("\n")), ""]
    return "".join(line + newline for line in lines).encode()


def chat_chunk(delta=None, finish=None, **more):
    choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish}]
    return {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "served", "choices": choices, **more}


def chat_events(said):
    deltas = [{"role": "assistant", "content": ""}]
    deltas += [{"reasoning_content": piece} for piece in said.pieces(said.thought)]
    deltas += [{"content": piece} for piece in said.pieces(said.text)]
    for index, (name, arguments) in enumerate(said.calls):
        function = {"name": name, "arguments": ""}
        deltas.append({"tool_calls": [{"index": index, "id": f"id{index}", "type": "function", "function": function}]})
        deltas += [{"tool_calls": [{"index": index, "function": {"arguments": p}}]} for p in said.pieces(arguments)]
    usage = {
        "prompt_tokens": 100,
        "completion_tokens": 20,
        "total_tokens": 120,
        "prompt_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 10},
        "completion_tokens_details": {"reasoning_tokens": 5},
    }
    finish = "length" if said.cut_off else "tool_calls" if said.calls else "stop"
    return [*map(chat_chunk, deltas), chat_chunk({}, finish), chat_chunk(usage=usage), "[DONE]"]


def responses_events(said):
    shell = {"id": "r", "object": "response", "created_at": 1, "model": "served", "output": [], "tools": []}
    events, items = [{"type": "response.created", "response": shell}], []

    def add(item, blank, *between):
        place = {"output_index": len(items), "item_id": item["id"]}
        events.append({"type": "response.output_item.added", "item": item | blank, **place})
        events.extend(event | place for event in between)
        events.append({"type": "response.output_item.done", "item": item, **place})
        items.append(item)

    if said.thought:
        summary = [{"type": "summary_text", "text": said.thought}]
        item = {"type": "reasoning", "id": "rs", "summary": summary, "encrypted_content": "sealed"}
        add(item, {"summary": [], "encrypted_content": "sea"})
    if said.text:
        part = {"type": "output_text", "text": said.text, "annotations": []}
        item = {"type": "message", "id": "msg", "role": "assistant", "status": "completed", "phase": "commentary"}
        add(
            item | {"content": [part]},
            {"content": []},
            {"type": "response.content_part.added", "content_index": 0, "part": part | {"text": ""}},
            *(
                {"type": "response.output_text.delta", "content_index": 0, "delta": piece, "logprobs": []}
                for piece in said.pieces(said.text)
            ),
        )
    for index, (name, arguments) in enumerate(said.calls):
        item = {"type": "function_call", "id": f"fc{index}", "call_id": f"id{index}", "name": name}
        deltas = [{"type": "response.function_call_arguments.delta", "delta": p} for p in said.pieces(arguments)]
        add(item | {"arguments": arguments}, {"arguments": ""}, *deltas)
    usage = {
        "input_tokens": 100,
        "output_tokens": 20,
        "total_tokens": 120,
        "input_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 10},
        "output_tokens_details": {"reasoning_tokens": 5},
    }
    status = "incomplete" if said.cut_off else "completed"
    details = {"reason": "max_output_tokens"} if said.cut_off else None
    final = shell | {"status": status, "output": items, "usage": usage, "incomplete_details": details}
    events.append({"type": f"response.{status}", "response": final})
    return [event | {"sequence_number": number} for number, event in enumerate(events)]


def anthropic_events(said):
    usage = {"input_tokens": 30, "cache_read_input_tokens": 60, "cache_creation_input_tokens": 10, "output_tokens": 1}
    message = {"id": "m", "type": "message", "role": "assistant", "model": "served", "content": [], "usage": usage}
    blocks = []
    if said.thought:
        deltas = [{"type": "thinking_delta", "thinking": piece} for piece in said.pieces(said.thought)]
        deltas.append({"type": "signature_delta", "signature": "sealed"})
        blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas))
        blocks.append(({"type": "redacted_thinking", "data": "opaque"}, []))
    if said.text:
        blocks.append(
            ({"type": "text", "text": ""}, [{"type": "text_delta", "text": p} for p in said.pieces(said.text)])
        )
    for index, (name, arguments) in enumerate(said.calls):
        deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in ["", *said.pieces(arguments)]]
        blocks.append(({"type": "tool_use", "id": f"id{index}", "name": name, "input": {}}, deltas))
    events = [{"type": "message_start", "message": message}, {"type": "ping"}]
    for index, (block, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    stop = "max_tokens" if said.cut_off else "tool_use" if said.calls else "end_turn"
    usage = {"output_tokens": 20, "input_tokens": None, "output_tokens_details": {"thinking_tokens": 5}}
    return [
        *events,
        {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage},
        {"type": "message_stop"},
    ]


EVENTS = {"openai-chat": chat_events, "openai-responses": responses_events, "anthropic": anthropic_events}


def body_of(api, **said):
    return sse(EVENTS[api](Said(**said)))
