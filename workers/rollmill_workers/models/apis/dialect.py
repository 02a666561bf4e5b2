"""What the three APIs share in writing a request."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar
from weakref import WeakKeyDictionary, WeakValueDictionary
from zlib import crc32

from yarl import URL

from rollmill_envs.protocol import Message, Prompt
from rollmill_workers.job import ModelSpec
from rollmill_workers.models.apis.reply import Reply
from rollmill_workers.models.chat import Chat
from rollmill_workers.models.failures import RejectionError
from rollmill_workers.models.providers import SELF_HOSTED, server_of
from rollmill_workers.models.turn import Caller, ToolCall, Turn, Usage
from rollmill_workers.models.wire.codec import encode, is_json_object, members

DEFAULT_OUTPUT_TOKENS = 16_000
DEFAULT_REASONING_OUTPUT_TOKENS = 32_000

_UNKNOWN_FIELD = re.compile(
    r"unsupported|not supported|unknown (name|field|param)|unrecognized|unexpected|not permitted|extra_forbidden"
)
_ABOUT_OUTPUT = re.compile(r"max_\w*tokens|completion|output")
_ABOUT_PROMPT = re.compile(
    r"\b(prompt|input)\b.{0,30}(too long|exceeds?|longer than)|request has \d|messages resulted in|exceed_context_size"
)
_UPPER_BOUND = re.compile(r"(?:at most|or equal to|<=|\d >|\[1,|between 1 and|maximum value of) `?(\d{1,9})")


@dataclass(eq=False)
class Tools:
    schemas: Sequence[Mapping[str, Any]]
    """Held so that its id, by which this is found, stays its own."""
    encoded: bytes


@dataclass(frozen=True, slots=True)
class Opening:
    """An encoded prompt. It lives as long as its Prompt or a chat that uses it."""

    tools: Tools
    system: bytes


class Dialect(ABC):
    """One model's requests. A body is: fixed settings, this call's own, tools, system messages, the conversation."""

    path: ClassVar[str]
    limit_field: str

    def __init__(self, spec: ModelSpec, capture_tokens: bool) -> None:
        self.spec = spec
        self.server = server_of(spec.endpoint)
        self.capture_tokens = capture_tokens
        sampling = spec.sampling
        self._extra = dict(sampling.extra_body)
        asked = sampling.max_tokens
        for field in ("max_tokens", "max_completion_tokens", "max_output_tokens"):
            if isinstance(self._extra.get(field), int) and self._extra[field] > 0:
                self.limit_field, asked = field, self._extra.pop(field)
        thinking = self._extra.get("thinking")
        thinking_budget = thinking.get("budget_tokens", 0) if isinstance(thinking, dict) else 0
        default = DEFAULT_REASONING_OUTPUT_TOKENS if sampling.reasoning_effort else DEFAULT_OUTPUT_TOKENS
        self.max_output_tokens: int = asked or default + thinking_budget
        self._limit_fits_below = math.inf
        """The size of the smallest chat for which the server has refused the output limit."""
        self._optional = {field: value for field, value in self.optional_fields().items() if field not in self._extra}
        self._openings: WeakKeyDictionary[Prompt, Opening] = WeakKeyDictionary()
        self._tools: WeakValueDictionary[int, Tools] = WeakValueDictionary()
        self._encode_settings()

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """The API's own fields that are the same in every request. None is not sent."""

    @abstractmethod
    def optional_fields(self) -> dict[str, Any]:
        """Fields that we add unasked and drop if the server does not know them. None marks one that varies by call."""

    @abstractmethod
    def tool_fields(self, schemas: Sequence[Mapping[str, Any]]) -> dict[str, Any]: ...

    @abstractmethod
    def system(self, texts: Sequence[str]) -> bytes:
        """The system messages, and the opening of the conversation."""

    @abstractmethod
    def message(self, message: Message, chat: Chat, index: int) -> bytes: ...

    @abstractmethod
    def turn(self, turn: Turn, chat: Chat, index: int) -> bytes: ...

    @abstractmethod
    def reply(self) -> Reply[Any]: ...

    def closing(self, chat: Chat) -> bytes:
        return b"]}"

    def headers(self, key: str | None) -> dict[str, str]:
        if not key:
            return {}
        return {"api-key": key} if self.server == "azure" else {"Authorization": f"Bearer {key}"}

    def url(self, base_url: URL) -> URL:
        return base_url.with_path(self.root(base_url) + self.path, keep_query=True)

    def root(self, base_url: URL) -> str:
        """The path that `path` follows."""
        root = base_url.path.rstrip("/").removesuffix(self.path)
        if self.server == "azure" and root in ("", "/openai"):
            return "/openai" if "api-version" in base_url.query else "/openai/v1"
        return root or ("/v1" if self.server in ("openai", *SELF_HOSTED) else "")

    def opening(self, prompt: Prompt) -> Opening:
        opening = self._openings.get(prompt)
        if opening is None:
            tools = self._tools.get(id(prompt.tools))
            if tools is None:
                fields = self.tool_fields(prompt.tools) if prompt.tools else {}
                ours = {
                    field: value for field, value in fields.items() if value is not None and field not in self._extra
                }
                tools = self._tools[id(prompt.tools)] = Tools(prompt.tools, members(ours))
            opening = self._openings[prompt] = Opening(tools, self.system(prompt.system))
        return opening

    def output_limit(self, chat: Chat) -> int | None:
        """None leaves it to the server, which has shown that it has less room than our limit."""
        return self.max_output_tokens if chat.size < self._limit_fits_below else None

    def request(self, chat: Chat, caller: Caller, limit: int | None) -> list[bytes]:
        own = b"" if limit is None else b',"%b":%d' % (self.limit_field.encode(), limit)
        if "seed" in self._optional:
            own += b',"seed":%d' % request_seed(caller)
        if "prompt_cache_key" in self._optional:
            # By task: repeats share a prefix, and one key for a whole sweep would overflow the machine it routes to.
            own += b',"prompt_cache_key":"%x"' % crc32(encode((caller.suite, caller.task_id, caller.role)))
        opening = chat.opening
        return [self._settings, own, opening.tools.encoded, opening.system, *chat.pieces, self.closing(chat)]

    def learn(self, rejection: RejectionError, chat: Chat, limit: int | None) -> int | None:
        """Change later requests where the cause is a choice of ours. Return the output limit to try again with."""
        said = rejection.said
        if rejection.ending is None and _UNKNOWN_FIELD.search(said):
            for field in [field for field in self._optional if re.search(rf"\b{field}\b", said)]:
                del self._optional[field]
            self._encode_settings()
        elif limit is None:
            return None
        elif rejection.ending == "overflow":
            # The limit may be the cause unless the server blames the prompt alone.
            if _ABOUT_OUTPUT.search(said) or not _ABOUT_PROMPT.search(said):
                return self.limit_that_fits(said, chat, limit)
        elif self.limit_field in said and (bound := _UPPER_BOUND.search(said)) and 0 < int(bound[1]) < limit:
            self.max_output_tokens = min(self.max_output_tokens, int(bound[1]))
            return self.max_output_tokens
        return limit

    def limit_that_fits(self, said: str, chat: Chat, limit: int) -> int | None:
        """The prompt and `limit` together may pass the context window."""
        self._limit_fits_below = min(self._limit_fits_below, chat.size)
        return None

    def _encode_settings(self) -> None:
        sampling = self.spec.sampling
        fields = {"model": self.spec.name, "stream": True, "temperature": sampling.temperature, "top_p": sampling.top_p}
        fields |= self._optional | self.settings()
        for field, value in self._extra.items():
            ours = fields.get(field)
            fields[field] = ours | value if isinstance(ours, dict) and isinstance(value, dict) else value
        self._settings = encode({field: value for field, value in fields.items() if value is not None})[:-1]


class ListDialect(Dialect):
    """An API whose conversation is one flat list, system messages included."""

    list_field: ClassVar[bytes]

    def system(self, texts: Sequence[str]) -> bytes:
        items = encode([{"role": "system", "content": text} for text in texts])
        return b',"%b":%b' % (self.list_field, items[:-1])

    def joined(self, items: list[Any], chat: Chat, index: int) -> bytes:
        first = index == 0 and chat.opening.system.endswith(b"[")
        return (b"" if first else b",") + encode(items)[1:-1]


def request_seed(caller: Caller) -> int:
    """Differs by trial, role and turn, and is the same on a retry. 31 bits suit every server."""
    return crc32(b"%d %d %b %d" % (caller.seed, caller.repeat, caller.role.encode(), caller.calls)) & 0x7FFF_FFFF


def valid_arguments(arguments: str) -> str:
    """Servers parse the history's arguments again, and refuse every later request if one is broken."""
    return arguments if is_json_object(arguments) else "{}"


def text_of(content: Any) -> str:
    """The text of a message's content, which may be missing or come in parts."""
    if isinstance(content, list):
        return "".join(part.get("text") or "" for part in content)
    return content or ""


def as_turn(message: Message) -> Turn:
    """An assistant message that did not come from this API."""
    calls = []
    for call in message.get("tool_calls") or ():
        arguments = call["function"].get("arguments") or "{}"
        text = arguments if isinstance(arguments, str) else encode(arguments).decode()
        calls.append(ToolCall(call["id"], call["function"]["name"], text))
    return Turn(text_of(message.get("content")), calls, "stop", Usage())
