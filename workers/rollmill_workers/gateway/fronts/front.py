"""What the three APIs have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from secrets import token_hex
from typing import Any, ClassVar

from rollmill_envs.content import Parts, image_part, is_image, text_part
from rollmill_envs.errors import ImageError
from rollmill_envs.protocol import Message
from rollmill_workers.models.turn import Turn
from rollmill_workers.models.wire.codec import encode
from rollmill_workers.settings import Api

Json = dict[str, Any]

OVERFLOW = "context_length_exceeded"
SEND_ALL = "Nothing is stored, so send the whole conversation."
_ALWAYS_READ = frozenset({"model", "stream", "tools", "temperature", "top_p", "tool_choice"})
_BOOKKEEPING = frozenset({
    "background", "cache_control", "client_metadata", "metadata", "prompt_cache_key", "prompt_cache_options",
    "prompt_cache_retention", "safety_identifier", "seed", "service_tier", "store", "stream_options", "user",
})  # fmt: skip
"""They say how a call is filed, cached or seeded, which is rollmill's business."""
_DEFAULTS = {"n": 1, "frequency_penalty": 0, "presence_penalty": 0, "truncation": "disabled", "modalities": ["text"]}
_NATIVE = frozenset({
    "chat_template_kwargs", "frequency_penalty", "logit_bias", "min_p", "presence_penalty", "repetition_penalty",
    "top_k",
})  # fmt: skip
"""These go on as they are to an endpoint that speaks the same API."""


class Refusal(Exception):
    """An error reply. No client should send the request again."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code


def unsupported(what: str, advice: str = "") -> Refusal:
    return Refusal(400, "unsupported_parameter", f"rollmill's gateway cannot pass on {what}. {advice}".strip())


@dataclass
class Asked:
    """A request in the terms of OpenAI's chat API."""

    api: Api
    messages: list[Message]
    tools: list[Json]
    sampling: Json
    """Keywords of `chat`. None is not set."""
    tool_choice: str | Json | None = None
    """`none`, `required`, or {"name": ...}."""
    schema: Json | None = None
    """The form of the reply: {"type": "json_object"}, or {"type": "json_schema", "schema": ..., ...}."""
    stop: list[str] = field(default_factory=list)
    verbosity: str | None = None
    native: Json = field(default_factory=dict)


class Front(ABC):
    """One HTTP request. A reply is written only when it is whole, since a failed call is tried again from its start."""

    api: ClassVar[Api]
    fields: ClassVar[frozenset[str]]
    """The API's own that `read` takes in."""

    def __init__(self, model: str) -> None:
        self.model, self.id = model, token_hex(12)

    def parse(self, body: Json) -> Asked:
        given = {name: value for name, value in body.items() if value not in (None, False, [], {}, "")}
        given |= {name: 0 for name in ("min_p", "top_k") if body.get(name) == 0}  # a server's default may be another
        if given.get("background"):
            raise unsupported("`background`")
        others = given.keys() - self.fields - _ALWAYS_READ - _BOOKKEEPING
        others = {name for name in others if name not in _DEFAULTS or given[name] != _DEFAULTS[name]}
        if unknown := others - _NATIVE:
            raise unsupported(", ".join(f"`{name[:100]}`" for name in sorted(unknown)[:10]))
        asked = self.read(body)
        asked.sampling |= {"temperature": body.get("temperature"), "top_p": body.get("top_p")}
        asked.native = {name: given[name] for name in others}
        return asked

    @abstractmethod
    def read(self, body: Json) -> Asked: ...

    @abstractmethod
    def document(self, turn: Turn) -> Json: ...

    @abstractmethod
    def opening(self) -> bytes:
        """The first events of a stream, which may go out long before the reply is there."""

    @abstractmethod
    def keep_alive(self) -> bytes:
        """An event that says nothing. Some clients' clocks do not stop for a comment."""

    @abstractmethod
    def events(self, turn: Turn) -> bytes:
        """The rest of the stream."""

    def error(self, refusal: Refusal) -> Json:
        details = {"message": str(refusal), "type": "invalid_request_error", "param": None, "code": refusal.code}
        return {"error": details}

    def error_event(self, refusal: Refusal) -> bytes:
        return b"data: %b\n\n" % encode(self.error(refusal))


def named_events(events: Iterable[Json]) -> bytes:
    return b"".join([b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event)) for event in events])


def texts_of(content: Any) -> list[str]:
    if content is None or isinstance(content, str):
        return [content] if content else []
    texts = []
    for part in content:
        if part["type"] not in ("text", "input_text", "output_text", "refusal"):
            raise unsupported(
                f"content of the type `{part['type']}`", "It takes text, and images from users and tools."
            )
        texts.append(string(part["refusal" if part["type"] == "refusal" else "text"]))
    return texts


def text_of(content: Any) -> str:
    return "\n".join(texts_of(content))


def content_of(content: Any) -> str | Parts:
    """As `text_of`, unless it holds an image."""
    if not isinstance(content, list) or not any(map(is_image, content)):
        return text_of(content)
    try:
        return [image_part(part) if is_image(part) else text_part(text_of([part])) for part in content]
    except ImageError as error:
        raise Refusal(400, "invalid_image", str(error)) from None


def said(role: str, content: Any) -> Message:
    return spoken(role, content_of(content) if role == "user" else text_of(content))


def string(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"expected text, not {type(value).__name__}")
    return value


def role_of(message: Json) -> str:
    if (role := message["role"]) not in ("system", "developer", "user", "assistant"):
        raise unsupported(f"a message of the role `{role}`")
    return "system" if role == "developer" else string(role)


def assistant(text: str, calls: list[Message]) -> Message:
    return {"role": "assistant", "content": text or None, "tool_calls": calls} if calls else spoken("assistant", text)


def spoken(role: str, text: str | Parts) -> Message:
    return {"role": role, "content": text}


def tool_result(call_id: Any, text: str | Parts) -> Message:
    return {"role": "tool", "tool_call_id": string(call_id), "content": text}


def function_tool(kind: Any, tool: Mapping[str, Any], parameters: str = "parameters") -> Json:
    if kind != "function":
        raise unsupported(f"a tool of the type `{kind}`", "It takes functions, which the agent runs itself.")
    function = {"name": string(tool["name"]), "description": string(tool.get("description") or "")}
    schema = dict(tool.get(parameters) or {"type": "object", "properties": {}})
    return {"type": "function", "function": function | {"parameters": schema} | only(tool, "strict")}


def only(source: Mapping[str, Any], *names: str) -> Json:
    return {name: source[name] for name in names if source.get(name)}


def refuse_others(name: str, section: Mapping[str, Any], *known: str) -> None:
    for other in sorted(only(section, *section.keys() - set(known))):
        raise unsupported(f"`{name}.{other}`")


def openai_tool_choice(choice: Any) -> str | Json | None:
    if choice in (None, "auto", "none", "required"):
        return None if choice == "auto" else choice
    if isinstance(choice, str) or choice["type"] != "function":
        raise unsupported(f"the `tool_choice` `{choice if isinstance(choice, str) else choice['type']}`")
    return {"name": string(choice.get("function", choice)["name"])}


def reply_schema(form: Mapping[str, Any] | None) -> Json | None:
    if not form or form["type"] == "text":
        return None
    if form["type"] == "json_object":
        return {"type": "json_object"}
    if form["type"] != "json_schema":
        raise unsupported(f"a reply format of the type `{form['type']}`")
    details = form.get("json_schema", form)
    named = {"type": "json_schema", "name": "reply", "schema": dict(details["schema"])}
    return named | only(details, "name", "description", "strict")
