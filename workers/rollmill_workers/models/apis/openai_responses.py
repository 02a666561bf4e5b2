"""OpenAI's Responses API. Nothing is stored with the provider, so each request resends every output item."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from rollmill_envs.content import ImagePart, images_in
from rollmill_envs.protocol import Message
from rollmill_workers.models.apis.dialect import ListDialect, as_turn, text_of
from rollmill_workers.models.apis.images import url_gap, written
from rollmill_workers.models.apis.openai_usage import Counts
from rollmill_workers.models.apis.reply import Reply, aborted
from rollmill_workers.models.chat import Chat
from rollmill_workers.models.failures import classify_event
from rollmill_workers.models.turn import CallError, Remedy, ToolCall, Turn

Item = dict[str, Any]


class OpenAIResponses(ListDialect):
    path = "/responses"
    list_field = b"input"

    def settings(self) -> dict[str, Any]:
        effort = self.sampling.reasoning_effort
        return {"store": False, "reasoning": {"effort": effort} if effort else None}

    def optional_fields(self) -> dict[str, Any]:
        fields = {"include": ["reasoning.encrypted_content"]} if self.profile.encrypted_reasoning else {}
        return fields | super().optional_fields()

    def tools(self, schemas: Sequence[Mapping[str, Any]]) -> Sequence[Mapping[str, Any]]:
        # This API makes tools strict unless told not to, which would turn optional parameters into required ones.
        return [{"type": "function", "parameters": None, "strict": False, **schema["function"]} for schema in schemas]

    def message(self, message: Message, chat: Chat, index: int) -> bytes:
        role, content = message["role"], message.get("content")
        if role == "assistant":
            return self.turn(as_turn(message), chat, index)
        text = (
            written(content, _image, "input_text") if type(content) is list and images_in(content) else text_of(content)
        )
        if role == "tool":
            item = {"type": "function_call_output", "call_id": self.call_id(message["tool_call_id"]), "output": text}
        else:
            item = {"role": role, "content": text}
        return self.joined([item], chat, index)

    def turn(self, turn: Turn, chat: Chat, index: int) -> bytes:
        native = turn.native
        if not isinstance(native, list):
            native = [{"role": "assistant", "content": turn.text}] if turn.text else []
            native += [{"type": "function_call"}] * len(turn.calls)
        calls = iter(turn.calls)
        items: list[Item] = []
        reasoning: list[Item] = []  # It may only be sent together with the item that followed it.
        for item in native:
            if item.get("type") == "reasoning":
                reasoning.append(item)
                continue
            if item.get("type") != "function_call":
                items += [*reasoning, item]
            elif call := next(calls, None):
                call_id, name, arguments = self.as_sent(call, chat)
                items += [*reasoning, item | {"call_id": call_id, "name": name, "arguments": arguments}]
            reasoning = []
        return self.joined(items or [{"role": "assistant", "content": ""}], chat, index)

    def reply(self) -> "ResponsesReply":
        return ResponsesReply(self.max_output_tokens, self.server == "vllm")


def _image(part: ImagePart) -> Item:
    return {"type": "input_image", "image_url": url_gap(part), "detail": part["image_url"].get("detail", "auto")}


class _Incomplete(Struct, gc=False):
    reason: str | None = None


class _Response(Struct, gc=False):
    model: str | None = None
    status: str | None = None
    output: list[Item] | None = None
    usage: Counts | None = None
    service_tier: str | None = None
    error: Any = None
    incomplete_details: _Incomplete | None = None


class _Event(Struct, gc=False):
    type: str = ""
    delta: Any = None
    output_index: int | None = None
    item: Item | None = None
    response: _Response | None = None
    error: Any = None
    code: Any = None
    message: Any = None
    param: Any = None


_MODELS_OWN_ENDS = (None, "max_output_tokens", "max_tokens", "reasoning_deadline_exceeded", "content_filter")
_ENDS = ("response.completed", "response.incomplete", "response.failed", "response.cancelled")
_HIDDEN_ABORTS = (
    "vLLM's Responses route reports an aborted reply as completed, so half a reply would be scored "
    "(set the endpoint's api to openai-chat)"
)


class ResponsesReply(Reply[_Event]):
    __slots__ = ("_items", "_unfinished", "_vllm")

    decoder = msgspec.json.Decoder(_Event)

    def __init__(self, limit: int, vllm: bool) -> None:
        super().__init__(limit)
        self._vllm = vllm
        self._items: dict[int, Item] = {}
        self._unfinished: list[str] = []
        """The deltas of the item under way, which matter only if it never ends."""

    def take(self, events: list[_Event]) -> bool:
        progressed = False
        for event in events:
            kind = event.type
            if isinstance(event.delta, str):
                self._unfinished.append(event.delta)
            elif kind == "response.output_item.done" and event.item:
                self._items[len(self._items) if event.output_index is None else event.output_index] = event.item
                self._unfinished.clear()
            elif kind in _ENDS and event.response:
                self._end(event.response, kind.removeprefix("response."))
                return True
            elif kind in ("error", "response.error") or event.error:
                raise classify_event(
                    event.error or {"code": event.code, "message": event.message, "param": event.param}
                )
            elif self._is_preamble(event):
                continue
            progressed = True
        return progressed

    def _is_preamble(self, event: _Event) -> bool:
        """Silent reasoning may follow these, so they leave the wait for the first event running."""
        if event.item is not None:
            return event.item.get("type") == "reasoning" and not self._items
        return event.response is not None or not event.type.startswith("response.")

    def take_document(self, document: dict[str, Any]) -> None:
        self.take([self.convert({"type": f"response.{document.get('status')}", "response": document})])

    def content(self) -> tuple[str, list[ToolCall], str | None, Any]:
        items = [item for _, item in sorted(self._items.items())]
        text, reasoning, calls = [], [], []
        for item in items:
            parts = item.get("content") or ()
            if item.get("type") == "message":
                text += [part.get("text") or part.get("refusal") or "" for part in parts]
                if self.finish == "stop" and any(part.get("type") == "refusal" for part in parts):
                    self.finish = "refusal"
            elif item.get("type") == "reasoning":
                reasoning += [part.get("text") or "" for part in parts or item.get("summary") or ()]
            elif item.get("type") == "function_call" and item.get("status") != "incomplete":
                calls.append(ToolCall(item.get("call_id") or "", item.get("name") or "", item.get("arguments") or ""))
        return "".join(text + self._unfinished), calls, "\n\n".join(reasoning) or None, items or None

    def _end(self, response: _Response, status: str) -> None:
        if response.error:
            raise classify_event(response.error)
        if status == "completed" and response.status in ("incomplete", "failed", "cancelled"):
            status = response.status
        reason = response.incomplete_details.reason if response.incomplete_details else None
        details = response.usage and response.usage.input_tokens_details
        turns = details.input_tokens_per_turn if details else None
        if turns == [] or (self._vllm and not turns):  # Only its code for gpt-oss counts turns, and reports aborts.
            raise CallError(_HIDDEN_ABORTS, Remedy.STOP_RUN, billable=True)
        if status == "completed":
            self.finish = "stop"
        elif status == "incomplete" and reason in _MODELS_OWN_ENDS:
            self.finish = "refusal" if reason == "content_filter" else "length"
        else:
            raise aborted(reason or status)
        if len(response.output or ()) > len(self._items):
            self._items = dict(enumerate(response.output or ())) | self._items
        self._unfinished.clear()
        self.model, self.done = response.model, True
        if response.usage:
            response.usage.update(self)
            self.tier = response.service_tier
