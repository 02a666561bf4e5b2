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
from rollmill_workers.models.apis.refusals import lower_limit, named_by_param, named_in_words
from rollmill_workers.models.apis.reply import Reply
from rollmill_workers.models.apis.tools import Tools
from rollmill_workers.models.chat import Chat
from rollmill_workers.models.failures import RejectionError
from rollmill_workers.models.providers import profile_of, server_of
from rollmill_workers.models.turn import Caller, ToolCall, Turn, Usage
from rollmill_workers.models.wire.codec import Pieces, encode, is_json_object, members

DEFAULT_OUTPUT_TOKENS = 16_000
DEFAULT_REASONING_OUTPUT_TOKENS = 32_000

_LEAST_FOR_REASONING = 1024
"""A suite's lower limit was meant for a model that answers at once. This is Anthropic's smallest thinking budget."""
_SAMPLING = ("temperature", "top_p", "reasoning_effort", "parallel_tool_calls")
_ABOUT_OUTPUT = re.compile(r"max_\w*tokens|completion|output")
_ABOUT_PROMPT = re.compile(
    r"\b(prompt|input)\b.{0,30}(too long|exceeds?|longer than)|request has \d|messages resulted in|exceed_context_size"
)


@dataclass(frozen=True, slots=True)
class Opening:
    """An encoded prompt. It lives as long as its Prompt or a chat that uses it."""

    tools: Tools
    system: bytes


class Dialect(ABC):
    """One model's requests. A body is: fixed settings, this call's own, tools, system messages, the conversation."""

    path: ClassVar[str]
    streamed: ClassVar[bool] = True

    def __init__(self, spec: ModelSpec, capture_tokens: bool) -> None:
        self.spec = spec
        self.server = server_of(spec.endpoint)
        self.profile = profile = profile_of(spec.endpoint, spec.name)
        self.capture_tokens = capture_tokens
        self.sampling = spec.sampling
        """Without the defaults that were dropped."""
        self.limit_field = profile.limit_field
        self.extra_header = b""
        self.accepted = False
        """A call has been answered with today's settings."""
        self.dropped: tuple[str, ...] = ()
        self.refused: str | None = None
        """A setting of the user's that the server does not accept."""
        self._extra = dict(spec.sampling.extra_body)
        self._optional = {field: value for field, value in self.optional_fields().items() if field not in self._extra}
        self._drop_known_refusals()
        self._limit_setting, asked = "max_tokens", self.sampling.max_tokens
        for field in ("max_tokens", "max_completion_tokens", "max_output_tokens"):
            if isinstance(self._extra.get(field), int) and self._extra[field] > 0:
                self.limit_field, self._limit_setting, asked = field, f"extra_body.{field}", self._extra.pop(field)
        thinking = self._extra.get("thinking")
        thinking_budget = thinking.get("budget_tokens", 0) if isinstance(thinking, dict) else 0
        default = DEFAULT_REASONING_OUTPUT_TOKENS if self.sampling.reasoning_effort else DEFAULT_OUTPUT_TOKENS
        self.max_output_tokens: int = asked or default + thinking_budget
        self._limit_is_ours = not asked
        self._limit_is_default = not asked or self._limit_setting in spec.defaults
        self._limit_fits_below = math.inf
        """The size of the smallest chat for which the server has refused our own output limit."""
        self._call_id = re.compile(profile.call_id).fullmatch if profile.call_id else None
        self._openings: WeakKeyDictionary[Prompt, Opening] = WeakKeyDictionary()
        self._tools: WeakValueDictionary[int, Tools] = WeakValueDictionary()
        self._encode_settings()

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """The API's own fields that are the same in every request. None is not sent."""

    def tool_settings(self) -> dict[str, Any]:
        """Those that are sent only with tools."""
        return {"parallel_tool_calls": self.sampling.parallel_tool_calls}

    def optional_fields(self) -> dict[str, Any]:
        """Fields that we add unasked and drop if the server refuses them. None marks one that varies by call."""
        return {"prompt_cache_key": None} if self.profile.prompt_cache_key else {}

    @abstractmethod
    def tools(self, schemas: Sequence[Mapping[str, Any]]) -> Sequence[Mapping[str, Any]]:
        """In this API's form."""

    @abstractmethod
    def system(self, texts: Sequence[str]) -> bytes:
        """The system messages, and the opening of the conversation."""

    @abstractmethod
    def message(self, message: Message, chat: Chat, index: int) -> bytes: ...

    @abstractmethod
    def turn(self, turn: Turn, chat: Chat, index: int) -> bytes: ...

    @abstractmethod
    def reply(self) -> Reply[Any]: ...

    @property
    def before_result_images(self) -> bytes:
        """What stands between tool results and the user message that shows their images."""
        return b',{"role":"assistant","content":"OK"}' if self.profile.no_user_after_tool else b""

    def closing(self, chat: Chat) -> bytes:
        return b"]}"

    def headers(self, key: str | None) -> dict[str, str]:
        if not key:
            return {}
        return {self.profile.key_header: f"Bearer {key}" if self.profile.key_header == "Authorization" else key}

    def url(self, base_url: URL) -> URL:
        return base_url.with_path(self.root(base_url) + self.path, keep_query=True)

    def root(self, base_url: URL) -> str:
        """The path that `path` follows."""
        root = base_url.path.rstrip("/").removesuffix(self.path)
        if self.server == "azure" and root in ("", "/openai"):
            return "/openai" if "api-version" in base_url.query else "/openai/v1"
        return root or self.profile.root

    def opening(self, prompt: Prompt) -> Opening:
        opening = self._openings.get(prompt)
        if opening is None:
            tools = self._tools.get(id(prompt.tools))
            if tools is None:
                tools = self._tools[id(prompt.tools)] = Tools(prompt.tools, self.profile)
                if prompt.tools and "tools" not in self._extra:
                    tools.encoded = members({"tools": self.tools(tools.as_sent())})
            opening = self._openings[prompt] = Opening(tools, self.system(prompt.system))
        return opening

    def call_id(self, given: str) -> str:
        """An id that another model or the agent's code made may not be one that this model takes."""
        if self._call_id is None or self._call_id(given):
            return given
        return f"c{crc32(encode(given)):08x}"

    def as_sent(self, call: ToolCall, chat: Chat) -> tuple[str, str, str]:
        """The id, name and arguments. Servers parse those again, and refuse every later request if one is broken."""
        tools = chat.opening.tools
        arguments = tools.arguments_out(call.name, call.arguments) if is_json_object(call.arguments) else "{}"
        return self.call_id(call.id), tools.name_out(call.name), arguments

    def output_limit(self, chat: Chat) -> int | None:
        """None leaves it to the server, which has shown that it has less room than our limit."""
        return self.max_output_tokens if chat.size < self._limit_fits_below else None

    def request(self, chat: Chat, caller: Caller, limit: int | None) -> Pieces:
        own = b"" if limit is None else b',"%b":%d' % (self.limit_field.encode(), limit)
        if (field := self.profile.seed_field) and field in self._optional:
            own += b',"%b":%d' % (field.encode(), request_seed(caller))
        if "prompt_cache_key" in self._optional:
            # By task: repeats share a prefix, and one key for a whole sweep would overflow the machine it routes to.
            own += b',"prompt_cache_key":"%x"' % crc32(encode((caller.suite, caller.task_id, caller.role)))
        opening, tools = chat.opening, chat.opening.tools.encoded
        settings = self._settings_with_tools if tools else self._settings
        if isinstance(choice := self._extra.get("tool_choice"), dict):
            settings = settings.replace(encode(choice), encode(opening.tools.choice_out(choice)))
        return [settings, own, tools, opening.system, *chat.pieces, self.closing(chat)]

    def learn(self, rejection: RejectionError, chat: Chat, limit: int | None) -> int | None:
        """Change later requests where the cause is a default. Return the output limit to try again with."""
        said = rejection.said
        if rejection.ending == "overflow":
            # The limit may be the cause unless the server blames the prompt alone.
            if limit and (_ABOUT_OUTPUT.search(said) or not _ABOUT_PROMPT.search(said)):
                return self.limit_that_fits(said, chat, limit)
        elif rejection.ending is None:
            if limit is None or (most := lower_limit(rejection, limit)) is None:
                self._learn_settings(rejection)
            elif not self._limit_is_default:
                self.refused = self._limit_setting
            else:
                self.max_output_tokens = min(self.max_output_tokens, most or self.max_output_tokens)
                note = self._limit_setting + f" above {self.max_output_tokens}" * bool(most)
                self.dropped = (*(other for other in self.dropped if not other.startswith(self._limit_setting)), note)
                # With no figure the cause may be this one prompt, so other calls keep their limit.
                return self.max_output_tokens if most else self.limit_that_fits(said, chat, limit)
        return limit

    def _learn_settings(self, rejection: RejectionError) -> None:
        sent = [f"extra_body.{field}" for field, value in self._extra.items() if value is not None]
        sent += [name for name in _SAMPLING if getattr(self.sampling, name) is not None and name not in self._extra]
        sent += self._optional
        # Words may be about something else. A setting that has been accepted is blamed only by `param`.
        doubtful = [name for name in sent if name in (*self._optional, "parallel_tool_calls") or not self.accepted]
        blamed = named_by_param(rejection, sent) or named_in_words(rejection, doubtful)
        ours = [name for name in blamed if name in self._optional]
        # Of two settings that do not go together, one is enough to drop.
        dropped = ours or [name for name in blamed if name in self.spec.defaults][:1]
        for name in dropped:
            self._drop(name)
        self._encode_settings()
        if blamed and not dropped:
            self.refused = blamed[0]

    def _drop_known_refusals(self) -> None:
        """The user's own settings are sent all the same: a gateway may take them, and the table may be out of date."""
        profile, effort, defaults = self.profile, self.sampling.reasoning_effort, self.spec.defaults
        reasoning = profile.reasons and (effort != "none" if effort else profile.reasons == "by_default")
        for name in dict.fromkeys((*profile.refused, *(profile.refused_while_reasoning if reasoning else ()))):
            if name in defaults and getattr(self.sampling, name) is not None:
                self._drop(name)
        if reasoning and "max_tokens" in defaults and (self.sampling.max_tokens or math.inf) < _LEAST_FOR_REASONING:
            self._drop("max_tokens")

    def _drop(self, name: str) -> None:
        note = name
        if name in self._optional:
            del self._optional[name]
        elif name.startswith("extra_body."):
            del self._extra[name.removeprefix("extra_body.")]
        else:
            note = f"{name}={str(getattr(self.sampling, name)).lower().removesuffix('.0')}"
            self.sampling = self.sampling.model_copy(update={name: None})
        self.dropped = (*self.dropped, note)

    def limit_that_fits(self, said: str, chat: Chat, limit: int) -> int | None:
        """The prompt and `limit` together may pass the context window."""
        if self._limit_is_ours:  # Bytes only suggest that another chat is as long, so a chosen limit is still sent.
            self._limit_fits_below = min(self._limit_fits_below, chat.size)
        return None

    def _encode_settings(self) -> None:
        sampling = self.sampling
        fields = {"model": self.spec.name, "stream": True, "temperature": sampling.temperature, "top_p": sampling.top_p}
        fields |= self._optional | self.settings()
        for field, value in self._extra.items():
            ours = fields.get(field)
            fields[field] = ours | value if isinstance(ours, dict) and isinstance(value, dict) else value
        self._settings, self._settings_with_tools = (
            encode({field: value for field, value in some.items() if value is not None})[:-1]
            for some in (fields, self.tool_settings() | fields)
        )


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
