"""A policy in this process: a function from token ids to token ids, and the chat template around it.

Sampled ids are never turned into text and back. Each prompt is the last one, the sample, and what was said since.
"""

import asyncio
import inspect
import re
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NamedTuple

from rollmill_envs.protocol import Message, Prompt
from rollmill_workers.models.apis.dialect import DEFAULT_OUTPUT_TOKENS, as_turn, request_seed
from rollmill_workers.models.apis.reply import aborted, name_calls
from rollmill_workers.models.chat import Chat, MessageChat
from rollmill_workers.models.reasoning import Parts, left_open, separate, split
from rollmill_workers.models.retries import Retries
from rollmill_workers.models.turn import Caller, CallError, Tokens, Turn, Usage
from rollmill_workers.models.wire.codec import parse_arguments
from rollmill_workers.policy.steering import Steering
from rollmill_workers.settings import Sampling

_CALL = re.compile(r"<tool_call>((?:(?!<tool_call>).)*?)</tool_call>", re.DOTALL)
_MAX_ABORTS = 8

Loop = asyncio.AbstractEventLoop | None


@dataclass(frozen=True, slots=True)
class TokenRequest:
    prompt_ids: list[int]
    max_tokens: int
    temperature: float
    top_p: float
    seed: int
    """This request's own."""
    session: str
    """The same for all turns of a trial, for sticky routing."""
    context: Any
    """What was passed to `rollout`."""


class Sample(NamedTuple):
    token_ids: Sequence[int]
    """With the token that ended the turn."""
    logprobs: Sequence[float] | None
    finish: Literal["stop", "length", "abort", "overflow"] = "stop"
    """An `abort` is tried again. `overflow` says that the prompt does not fit."""
    policy_version: int | None = None
    """Where the engine knows it. Default: the feed's."""


@dataclass(frozen=True)
class TokenPolicy:
    generate: Callable[[TokenRequest], Sample | Awaitable[Sample]]
    """An async function runs on the caller's event loop; a plain one on a thread, a call at a time."""
    tokenizer: Any
    """A Hugging Face tokenizer, or anything with its `apply_chat_template`, `encode` and `decode`."""
    _: KW_ONLY
    parse: Callable[[list[int]], Message] | None = None
    """From sampled ids to an assistant message. Default: calls are JSON in `<tool_call>` tags, as Qwen's are."""
    max_response_tokens: int | None = None
    """The most tokens after the first prompt, tool results included."""
    template_options: Mapping[str, Any] = field(default_factory=dict)
    """For `apply_chat_template`, such as `enable_thinking`."""


class Asker(NamedTuple):
    """Whoever wants a trial."""

    loop: Loop
    context: Any = None


class _TokenChat(MessageChat):
    def __init__(self, prompt: Prompt) -> None:
        super().__init__(prompt)
        self.ids: list[int] = []
        """The last prompt and its sample."""
        self._sampled: tuple[int, Turn] | None = None
        self.since = 0
        """Messages from here on came after that sample. 0 unless the agent kept it, right after its prompt."""
        self.opened = ""
        """The marker with which the latest prompt opens the reply's reasoning, if it does."""

    def sampled(self, turn: Turn, ids: list[int]) -> None:
        self.ids, self._sampled, self.since = ids, (len(self.messages), turn), 0

    def add_turn(self, turn: Turn) -> None:
        if self._sampled and self._sampled[0] == len(self.messages) and self._sampled[1] is turn:
            self.since = len(self.messages) + 1
        super().add_turn(turn)


class LocalPolicy:
    """Plays the agent's part in trials."""

    steering: Steering
    asker_of: Callable[[int], Asker | None]

    def __init__(self, policy: TokenPolicy, sampling: Sampling, home: Loop) -> None:
        self._policy, self._sampling, self._stream = policy, sampling, Asker(home)
        self._thread = ThreadPoolExecutor(1, "rollmill-policy")

    def with_sampling(self, sampling: Sampling) -> "LocalPolicy":
        other = copy(self)  # with the same thread
        other._sampling = sampling
        return other

    def chat(self, prompt: Prompt) -> Chat:
        return _TokenChat(prompt)

    async def reply(self, chat: Chat, caller: Caller) -> Turn:
        assert isinstance(chat, _TokenChat)
        started, retries = time.monotonic(), Retries(_MAX_ABORTS)
        asker = self.asker_of(caller.repeat) or self._stream
        request = self._request(chat, caller, asker.context)

        def send(_: object) -> Awaitable[Turn]:
            return self._attempt(request, chat.opened, asker.loop)

        while True:
            try:
                turn = await self.steering.take_turn(caller, lambda: self.steering.attempt(send))
                break
            except CallError as error:
                await asyncio.sleep(retries.delay(error, 0))
        name_calls(turn.calls, caller.calls)
        if turn.tokens:
            chat.sampled(turn, turn.tokens.prompt_ids + turn.tokens.output_ids)
        turn.latency_s = time.monotonic() - started
        return turn

    def _request(self, chat: _TokenChat, caller: Caller, context: Any) -> TokenRequest:
        sampling, budget = self._sampling, self._policy.max_response_tokens
        since = self._since_sample(chat)
        text = self._render(chat.system + chat.messages, chat.prompt.tools) if since is None else since
        ids = self._encode(text) if since is None else chat.ids + self._encode(text)
        chat.opened = left_open(text)
        caller.first_prompt = caller.first_prompt or len(ids)
        limit = sampling.max_tokens or DEFAULT_OUTPUT_TOKENS
        if budget is not None:
            limit = min(limit, caller.first_prompt + budget - len(ids))
        session = f"{caller.seed:x}-{caller.repeat}"
        temperature = 1 if sampling.temperature is None else sampling.temperature
        return TokenRequest(ids, limit, temperature, sampling.top_p or 1, request_seed(caller), session, context)

    def _since_sample(self, chat: _TokenChat) -> str | None:
        """What the template writes after the last sample's end token. None if the whole must be rendered."""
        if not chat.since:
            return None
        end = end_text(self._policy.tokenizer, chat.ids)
        # A blank stand-in for the history: templates rewrite old turns, and a model may write an end token's text.
        last = chat.messages[chat.since - 1]
        calls = [{**call, "function": {**call["function"], "arguments": "{}"}} for call in last.get("tool_calls", ())]
        history: list[Message] = [
            {"role": "user", "content": "?"},
            {"role": "assistant", "content": ""} | ({"tool_calls": calls} if calls else {}),
        ]
        before = self._render(history, (), ends=True)
        if not end or not before.rstrip().endswith(end):
            return None
        after = self._render(history + chat.messages[chat.since :], ()).split(end, before.count(end))
        return after[-1]

    def _render(self, messages: list[Message], tools: Sequence[Mapping[str, Any]], *, ends: bool = False) -> str:
        text: str = self._policy.tokenizer.apply_chat_template(
            [_for_template(message) for message in messages],
            tools=[dict(tool) for tool in tools] or None,
            tokenize=False,
            add_generation_prompt=not ends,
            **self._policy.template_options,
        )
        return text

    def _encode(self, text: str) -> list[int]:
        return list(self._policy.tokenizer.encode(text, add_special_tokens=False))

    async def _attempt(self, request: TokenRequest, opened: str, home: Loop) -> Turn:
        sample = Sample(*await self._generate(request, home)) if request.max_tokens > 0 else Sample([], [], "overflow")
        if sample.finish == "abort":
            raise aborted("the policy said abort")
        if sample.finish == "overflow":
            return Turn("", [], "overflow", Usage(), cost_usd=0.0)
        ids = list(map(int, sample.token_ids))
        read, parts = self._read(ids, opened, cut=sample.finish != "stop")
        logprobs: list[float | None] = [] if sample.logprobs is None else list(map(float, sample.logprobs))
        turn = Turn(
            read.text,
            read.calls if sample.finish == "stop" else [],
            sample.finish,
            Usage(len(request.prompt_ids), len(ids)),
            tokens=Tokens(request.prompt_ids, ids, logprobs),
            cost_usd=0.0,
            policy_version=sample.policy_version,
        )
        separate(turn, parts)
        return turn

    def _read(self, ids: list[int], opened: str, cut: bool) -> tuple[Turn, Parts]:
        """The sample's text and calls, and the speech and reasoning in that text."""
        tokenizer, parse = self._policy.tokenizer, self._policy.parse
        end = end_text(tokenizer, ids)
        text = tokenizer.decode(ids, skip_special_tokens=False).removesuffix(end)
        parts = split(text, opened, cut=cut)
        if parse is None:
            read = _turn_of(_parse_tagged(parts.speech))
            parts = parts._replace(speech=read.text)
            read.text = _CALL.sub("", text).strip() if read.calls else text
            return read, parts
        read = _turn_of(parse(ids))
        if parts.may_hold(read.calls):
            spoken = _turn_of(parse(self._encode(parts.blank(text) + end)))
            read = read if len(spoken.calls) == len(read.calls) else spoken
        own = split(read.text, cut=cut)
        if own.thoughts:
            return read, own
        # The parser may have taken out the reasoning, or only its markers.
        whole = all(thought.strip() in read.text for thought in parts.thoughts) and read.text.strip() != parts.speech
        return read, parts._replace(speech=parts.blank(read.text).strip() if whole and parts.thoughts else read.text)

    async def _generate(self, request: TokenRequest, home: Loop) -> Sample:
        generate = self._policy.generate
        if inspect.iscoroutinefunction(self._policy.generate):
            result = generate(request)
        else:
            result = await asyncio.wrap_future(self._thread.submit(generate, request))
        if not isinstance(result, Awaitable):
            return result

        async def finish() -> Sample:
            return await result

        # The trainer's clients and locks belong to its own loop.
        return await (asyncio.wrap_future(asyncio.run_coroutine_threadsafe(finish(), home)) if home else result)


def end_text(tokenizer: Any, ids: Sequence[int]) -> str:
    """The text of the last id if that is a special token, as one that ends a turn is."""
    last = list(ids[-1:])
    return "" if tokenizer.decode(last, skip_special_tokens=True) else tokenizer.decode(last, skip_special_tokens=False)


def _parse_tagged(text: str) -> Message:
    """A call that is not well formed stays text, as it does in vLLM."""
    calls = [parse_arguments(body) for body in _CALL.findall(text)]
    if not calls or not all(call and isinstance(call.get("name"), str) for call in calls):
        return {"content": text}
    return {"content": _CALL.sub("", text).strip(), "tool_calls": [{"function": call} for call in calls]}


def _turn_of(message: Message) -> Turn:
    return as_turn({**message, "tool_calls": [{"id": "", **call} for call in message.get("tool_calls") or ()]})


def _for_template(message: Message) -> Message:
    """Chat templates take arguments as objects."""
    if "tool_calls" not in message:
        return message
    calls = [
        {**call, "function": {**call["function"], "arguments": parse_arguments(call["function"]["arguments"]) or {}}}
        for call in message["tool_calls"]
    ]
    return {**message, "content": message["content"] or "", "tool_calls": calls}
