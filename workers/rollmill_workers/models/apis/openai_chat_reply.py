"""Assembles a turn from chat completion chunks."""

import math
from typing import Any

import msgspec
from msgspec import Struct

from rollmill_workers.models.apis.openai_usage import Counts
from rollmill_workers.models.apis.reply import Reply, aborted
from rollmill_workers.models.failures import classify_event
from rollmill_workers.models.providers import ABORTED, FINISHES, UNPARSED_CALL
from rollmill_workers.models.turn import Tokens, ToolCall, Turn
from rollmill_workers.models.wire.codec import encode

_READABLE: dict[Any, str] = {"reasoning.text": "text", "reasoning.summary": "summary"}
_PLACEHOLDER_LOGPROB = -9999


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _Fragment(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: Any = None


class _Delta(Struct, gc=False):
    content: str | list[dict[str, Any]] | None = None
    tool_calls: list[_Fragment] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[dict[str, Any]] | None = None
    refusal: str | None = None
    extra_content: Any = None


class _Logprob(Struct, gc=False):
    logprob: float | None = None


class _Logprobs(Struct, gc=False):
    content: list[_Logprob] | None = None


class _Choice(Struct, gc=False):
    index: int | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    error: Any = None


class _SglangIds(Struct, gc=False):
    input_ids: list[int] | None = None
    output_ids: list[list[int]] | None = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    model: str | None = None
    usage: Counts | None = None
    service_tier: str | None = None
    error: Any = None
    message: Any = None
    """Of an error that has no wrapper."""
    code: Any = None
    type: Any = None
    prompt_token_ids: list[int] | None = None
    sglext: _SglangIds | None = None


class _Call(Struct, gc=False):
    id: str
    name: str
    arguments: list[str]
    extra_content: Any = None


class ChatReply(Reply[_Chunk]):
    __slots__ = (
        "_calls",
        "_counted",
        "_finish_optional",
        "_indexed",
        "_native",
        "_reasoning",
        "_reasoning_field",
        "_refused",
        "_text",
        "_thinking",
        "_tokens",
        "aborted",
    )

    decoder = msgspec.json.Decoder(_Chunk)

    def __init__(self, limit: int, finish_optional: bool, capture_tokens: bool) -> None:
        super().__init__(limit)
        self._finish_optional = finish_optional
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._reasoning_field: str | None = None
        self._thinking: tuple[dict[str, Any], ...] = ()
        """Mistral's chunks, which go back inside the content."""
        self._calls: list[_Call] = []
        self._indexed: dict[int | None, _Call] = {}
        self._native: dict[str, Any] = {}
        self._refused = self._counted = self.aborted = False
        self._tokens = Tokens([], [], []) if capture_tokens else None

    @property
    def whole(self) -> bool:
        return self.finish is not None and self._counted

    def take(self, events: list[_Chunk]) -> bool:
        text, tokens = self._text, self._tokens
        progressed = False
        for chunk in events:
            if chunk.error or (chunk.message and not chunk.choices):
                flat = {"message": chunk.message, "code": chunk.code, "type": chunk.type}
                raise classify_event(chunk.error or flat)
            if chunk.model:
                self.model = chunk.model
            for choice in chunk.choices or ():
                if choice.index:
                    continue
                progressed = True
                if (delta := choice.delta) is not None:
                    if content := delta.content:
                        if isinstance(content, str):
                            text.append(content)
                        else:
                            self._take_parts(content)
                    if delta.tool_calls:
                        for fragment in delta.tool_calls:
                            self._take_fragment(fragment)
                    if delta.reasoning_content or delta.reasoning or delta.reasoning_details or delta.extra_content:
                        self._take_reasoning(delta)
                    if delta.refusal:
                        self._refused = True
                        text.append(delta.refusal)
                if choice.finish_reason or choice.error:
                    self._take_finish(choice)
            if chunk.usage is not None:
                chunk.usage.update(self)
                self.tier = chunk.service_tier
                self._counted = self.finish is not None and tokens is None  # SGLang's ids come later still.
            if tokens is not None:
                _take_tokens(chunk, tokens)
        return progressed

    def take_end_mark(self) -> None:
        super().take_end_mark()
        if self.finish is None and self._finish_optional and (self._text or self._calls or self._reasoning):
            self.finish = "stop"
        self._counted = True

    def take_document(self, document: dict[str, Any]) -> None:
        for choice in document.get("choices") or ():
            choice["delta"] = choice.get("message")
        chunk = self.convert(document)
        for choice in chunk.choices or ():
            for index, call in enumerate((choice.delta and choice.delta.tool_calls) or ()):
                call.index = index
        self.take([chunk])
        self.take_end_mark()

    def content(self) -> tuple[str, list[ToolCall], str | None, Any]:
        calls = [ToolCall(call.id, call.name, "".join(call.arguments)) for call in self._calls]
        native: dict[str, Any] = {}
        details = _merged(self._native.get("reasoning_details", []))
        reasoning = "".join(self._reasoning or (str(d.get("text") or d.get("summary") or "") for d in details))
        if self._thinking:
            native["thinking"] = [
                part | {"thinking": [{"type": "text", "text": "".join(part["thinking"])}]} for part in self._thinking
            ]
        if self._native:
            native["message"] = self._native | ({"reasoning_details": details} if details else {})
        if self._reasoning_field and not details:
            native["reasoning_field"] = self._reasoning_field
        if any(call.extra_content for call in self._calls):
            native["calls"] = [call.extra_content for call in self._calls]
        return "".join(self._text), calls, reasoning or None, native or None

    def turn(self, number: int) -> Turn:
        if self._refused and self.finish == "stop":
            self.finish = "refusal"
        turn = super().turn(number)
        if self._tokens is not None and (self._tokens.prompt_ids or self._tokens.output_ids):
            turn.tokens = self._tokens
        return turn

    def _take_fragment(self, fragment: _Fragment) -> None:
        function = fragment.function
        name = function.name if function else None
        call = self._indexed.get(fragment.index)
        if call is None or ((name or fragment.id) and _starts_another(call, fragment, name)):
            if call is None and fragment.index is None and self._calls and not name:
                call = self._calls[-1]
            else:
                call = self._indexed[fragment.index] = _Call("", "", [])
                self._calls.append(call)
        if fragment.id and not call.id:
            call.id = fragment.id
        if name and name != call.name:
            call.name += name
        if function and (arguments := function.arguments):
            call.arguments.append(arguments if isinstance(arguments, str) else encode(arguments).decode())
        if fragment.extra_content:
            call.extra_content = fragment.extra_content

    def _take_parts(self, parts: list[dict[str, Any]]) -> None:
        for part in parts:
            if isinstance(part.get("text"), str):
                self._text.append(part["text"])
            elif isinstance(part.get("thinking"), list):
                thoughts = [thought.get("text", "") for thought in part["thinking"]]
                self._reasoning += thoughts
                if not self._thinking or "signature" in self._thinking[-1]:
                    self._thinking += ({"type": "thinking", "thinking": []},)
                self._thinking[-1]["thinking"] += thoughts
                if part.get("signature"):
                    self._thinking[-1]["signature"] = part["signature"]

    def _take_reasoning(self, delta: _Delta) -> None:
        if thought := delta.reasoning_content or delta.reasoning:
            self._reasoning_field = "reasoning_content" if delta.reasoning_content else "reasoning"
            self._reasoning.append(thought)
        if delta.reasoning_details:
            self._native.setdefault("reasoning_details", []).extend(delta.reasoning_details)
        if delta.extra_content:
            if self._calls and not self._calls[0].extra_content:
                self._calls[0].extra_content = delta.extra_content  # Gemini checks the first call's signature.
            else:
                self._native["extra_content"] = delta.extra_content

    def _take_finish(self, choice: _Choice) -> None:
        if choice.error:
            raise classify_event(choice.error)
        if choice.finish_reason in ("stop", "tool_calls"):
            self.finish = self.finish or "stop"
            return
        reason, _, detail = str(choice.finish_reason).lower().partition(":")
        if unparsed := UNPARSED_CALL.search(f"{reason} {detail}"):
            # It is the model's own mistake, so it is answered like any call with broken arguments and not drawn again.
            if self.finish is None:
                self._calls.append(_Call("", unparsed[0], [str(choice.finish_reason)]))
        elif reason == "abort" and self._tokens is not None:
            self.aborted = True  # Its tokens may be of use, and SGLang's are still to come.
        elif ABORTED.search(reason):
            raise aborted(f"finish reason {reason}")
        if self.finish in (None, "stop"):
            self.finish = FINISHES.get(reason, "stop")


def _starts_another(call: _Call, fragment: _Fragment, name: str | None) -> bool:
    """Gemini gives its calls no index, or the same one."""
    if fragment.id and call.id:
        return fragment.id != call.id and (bool(name) or fragment.index is None)
    return bool(name and call.name and call.arguments) and fragment.index is None


def _merged(fragments: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """OpenRouter streams readable reasoning in fragments, with the signature on the last, and the rest whole."""
    details: list[dict[str, Any]] = []
    texts: list[list[str]] = []
    for fragment in fragments:
        field = _READABLE.get(fragment.get("type"))
        last = details[-1] if details else {}
        same = all(last.get(name) == fragment.get(name) for name in ("type", "index"))
        if field and same and not last.get("signature"):
            last |= {name: value for name, value in fragment.items() if value}
        else:
            details.append(dict(fragment))
            texts.append([])
        if field and fragment.get(field):
            texts[-1].append(fragment[field])
    for detail, pieces in zip(details, texts, strict=True):
        if pieces:
            detail[_READABLE[detail["type"]]] = "".join(pieces)
    return details


def _take_tokens(chunk: _Chunk, tokens: Tokens) -> None:
    tokens.prompt_ids = chunk.prompt_token_ids or tokens.prompt_ids
    for choice in chunk.choices or ():
        if not choice.index:
            tokens.prompt_ids = choice.prompt_token_ids or tokens.prompt_ids
            tokens.output_ids += choice.token_ids or ()
            if choice.logprobs is not None:
                tokens.logprobs += [real_logprob(entry.logprob) for entry in choice.logprobs.content or ()]
    if ids := chunk.sglext:
        tokens.prompt_ids = ids.input_ids or tokens.prompt_ids
        tokens.output_ids = ids.output_ids[0] if ids.output_ids else tokens.output_ids


def real_logprob(value: float | None) -> float | None:
    return value if value is not None and _PLACEHOLDER_LOGPROB < value < math.inf else None
