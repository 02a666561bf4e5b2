"""Assembles a turn from the events of Anthropic's Messages API."""

from typing import Any

import msgspec
from msgspec import Struct

from rollmill_workers.models.apis.reply import Count, Reply, aborted, first_known
from rollmill_workers.models.failures import classify_event
from rollmill_workers.models.providers import FINISHES
from rollmill_workers.models.turn import ToolCall
from rollmill_workers.models.wire.codec import encode, is_json_object

Block = dict[str, Any]


class _OutputDetails(Struct, gc=False):
    thinking_tokens: Count = None


class _CacheWrites(Struct, gc=False):
    ephemeral_1h_input_tokens: Count = None


class _Counts(Struct, gc=False):
    input_tokens: Count = None
    output_tokens: Count = None
    cache_read_input_tokens: Count = None
    cache_creation_input_tokens: Count = None
    output_tokens_details: _OutputDetails | None = None
    cache_creation: _CacheWrites | None = None
    speed: str | None = None


class _Message(Struct, gc=False):
    model: str | None = None
    usage: _Counts | None = None


class _Delta(Struct, gc=False):
    text: str | None = None
    partial_json: str | None = None
    thinking: str | None = None
    signature: str | None = None
    stop_reason: str | None = None


class _Event(Struct, gc=False):
    type: str = ""
    index: int = 0
    delta: _Delta | None = None
    content_block: Block | None = None
    message: _Message | None = None
    usage: _Counts | None = None
    error: Any = None


class AnthropicReply(Reply[_Event]):
    __slots__ = ("_blocks", "_stop_reason", "_uncached")

    decoder = msgspec.json.Decoder(_Event)

    def __init__(self, limit: int) -> None:
        super().__init__(limit)
        self._blocks: dict[int, tuple[Block, list[str]]] = {}
        self._stop_reason: str | None = None
        self._uncached: int | None = None

    def take(self, events: list[_Event]) -> bool:
        progressed = False
        for event in events:
            kind, delta = event.type, event.delta
            if kind == "content_block_delta" and delta:
                if event.index not in self._blocks:
                    raise aborted("a block lost its start")
                block, pieces = self._blocks[event.index]
                if piece := delta.text or delta.partial_json or delta.thinking:
                    pieces.append(piece)
                elif delta.signature is not None:
                    block["signature"] = delta.signature
                progressed = True
            elif kind == "content_block_start" and event.content_block:
                self._blocks[event.index] = event.content_block, []
                # Thinking can be silent, so its start leaves the wait for the first event running.
                progressed |= event.content_block.get("type") != "thinking"
            elif kind == "message_start" and event.message:
                self._blocks.clear()
                self.model = event.message.model
                self._count(event.message.usage)
            elif kind == "message_delta":
                self._stop_reason = (delta and delta.stop_reason) or self._stop_reason
                self._count(event.usage)
            elif kind == "message_stop":
                if self._stop_reason in (None, "abort", "error"):
                    raise aborted(f"stop reason {self._stop_reason or 'missing'}")
                self.finish, self.done = FINISHES.get(str(self._stop_reason), "stop"), True
                return True
            elif kind == "error" or event.error:
                raise classify_event(event.error)
        return progressed

    def take_document(self, document: dict[str, Any]) -> None:
        events = [
            {"type": "message_start", "message": document},
            *(
                {"type": "content_block_start", "index": index, "content_block": block}
                for index, block in enumerate(document.get("content") or ())
            ),
            {"type": "message_delta", "delta": {"stop_reason": document.get("stop_reason")}},
            {"type": "message_stop"},
        ]
        self.take([self.convert(event) for event in events])

    def content(self) -> tuple[str, list[ToolCall], str | None, Any]:
        text, reasoning, calls, native = [], [], [], []
        for index, (start, pieces) in self._blocks.items():
            block, grown, kind = dict(start), "".join(pieces), start.get("type")
            if kind == "text":
                block = {"type": "text", "text": (start.get("text") or "") + grown}
                text.append(block["text"])
            elif kind == "thinking":
                block["thinking"] = (start.get("thinking") or "") + grown
                reasoning.append(block["thinking"])
                if self.finish != "stop" and not block.get("signature"):
                    continue  # Cut off before it was signed, it would be refused.
            elif kind == "tool_use":
                given = block.pop("input", None)
                whole = given or index != next(reversed(self._blocks))
                arguments = grown or (encode(given or {}).decode() if whole else "")
                calls.append(ToolCall(start.get("id") or "", start.get("name") or "", arguments))
            elif "input" in block and is_json_object(grown):
                block["input"] = msgspec.json.decode(grown)
            native.append(block)
        plain = [block.get("type") for block in native] == ["text"] * bool(text) + ["tool_use"] * len(calls)
        return "".join(text), calls, "\n\n".join(filter(None, reasoning)) or None, None if plain else native

    def _count(self, counts: _Counts | None) -> None:
        if counts is None:
            return
        usage = self.usage
        self._uncached = first_known(counts.input_tokens, self._uncached)
        usage.cached = first_known(counts.cache_read_input_tokens, usage.cached)
        usage.cache_write = first_known(counts.cache_creation_input_tokens, usage.cache_write)
        usage.output = first_known(counts.output_tokens, usage.output)
        if counts.cache_creation:
            usage.cache_write_1h = counts.cache_creation.ephemeral_1h_input_tokens
        self.tier = counts.speed or self.tier
        if counts.output_tokens_details:
            usage.reasoning = first_known(counts.output_tokens_details.thinking_tokens, usage.reasoning)
        if self._uncached is not None:
            usage.input = self._uncached + (usage.cached or 0) + (usage.cache_write or 0)
