"""A policy in this process: a function from token ids to token ids, and the chat template around it."""

import asyncio
import inspect
import time
from array import array
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

from rollmill.feed.template import Template, end_text
from rollmill.feed.trainer_calls import Loop, call_generate, call_parse
from rollmill.sweep.plan import Plan
from rollmill_envs.errors import InputError
from rollmill_envs.protocol import Message, Prompt
from rollmill_tasks.loader import load_suite
from rollmill_workers.models.apis.dialect import DEFAULT_OUTPUT_TOKENS, request_seed
from rollmill_workers.models.apis.reply import aborted, name_calls
from rollmill_workers.models.chat import Chat, MessageChat
from rollmill_workers.models.retries import Retries
from rollmill_workers.models.tokens.formats import (
    PROMPT_END,
    Parser,
    UnreadableError,
    Written,
    find_parser,
    parse_tagged,
    read,
)
from rollmill_workers.models.tokens.history import STAND_IN, History, Span, seed_after
from rollmill_workers.models.turn import Caller, CallError, Remedy, Turn, Usage, assistant_message
from rollmill_workers.policy.steering import Steering
from rollmill_workers.settings import Sampling
from rollmill_workers.trial.offline import offered_tools

_OTHER_FORMAT = (
    "Give the tokenizer a chat template with tools and a `response_template`, or pass `parse=`. "
    "`agent.strategy: react` needs neither."
)
_WITHOUT_PARSE = "Without `parse` (in verl, `multi_turn.format`), the feed looks for a parser that fits."
_MAX_ABORTS = 8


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
    sampled: int = 0
    """How many ids at the end of the prompt this turn sampled before it was aborted."""


class Sample(NamedTuple):
    token_ids: Sequence[int]
    """With the token that ended the turn."""
    logprobs: Sequence[float] | None
    finish: Literal["stop", "length", "abort", "overflow"] = "stop"
    """After an `abort`, the turn goes on from these ids. `overflow` says that the prompt does not fit."""
    policy_version: int | None = None
    """Where the engine knows it. Default: the feed's."""


@dataclass(frozen=True)
class TokenPolicy:
    generate: Callable[[TokenRequest], Sample | Awaitable[Sample]]
    """An async function runs on the caller's event loop; a plain one on a thread, a call at a time."""
    tokenizer: Any
    """A Hugging Face tokenizer, or anything with its `apply_chat_template`, `encode` and `decode`."""
    _: KW_ONLY
    parse: Callable[..., Message | Awaitable[Message]] | None = None
    """From sampled ids, and `tools` if it has that parameter, to an assistant message.
    Default: the parser that reads back what the template writes."""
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
        self.history = History()

    def add(self, message: Message) -> None:
        self.history.add(len(self.messages), message)
        self.messages.append(message)

    def add_turn(self, turn: Turn) -> None:
        self.history.add(len(self.messages), message := assistant_message(turn), turn)
        self.messages.append(message)

    def sampled(self, turn: Turn, ids: "array[int] | None") -> None:
        self.history.sampled(len(self.messages), turn, ids)


class LocalPolicy:
    """Plays the agent's part in trials."""

    steering: Steering
    asker_of: Callable[[int], Asker | None]

    def __init__(self, policy: TokenPolicy, sampling: Sampling, home: Loop) -> None:
        self._policy, self._sampling, self._stream = policy, sampling, Asker(home)
        self._template = Template(policy.tokenizer, policy.template_options)
        self._thread = ThreadPoolExecutor(1, "rollmill-policy")
        self._parse: Parser = self._parse_as_given if policy.parse else parse_tagged
        self._parse_takes_tools = bool(policy.parse and "tools" in inspect.signature(policy.parse).parameters)
        self._refusal: str | None = None
        """Why no request can have tools."""

    async def check(self, plan: Plan) -> None:
        """Find the parser, and refuse a sweep whose calls would not be read. Only a run shows a user's agent's."""
        given = self._parse_as_given if self._policy.parse else None
        try:
            if not given or self._template.spells(STAND_IN):  # A toy vocabulary may hold only its own task's words.
                self._parse = await find_parser(self._template.probe, self._policy.tokenizer, given)
        except UnreadableError as error:
            remedy = _WITHOUT_PARSE if given else _OTHER_FORMAT
            self._refusal = f"cannot train this policy on tasks with tools: {error}. {remedy}"
            if await offers_tools(plan):
                raise InputError(self._refusal) from None

    def with_sampling(self, sampling: Sampling) -> "LocalPolicy":
        other = copy(self)  # with the same thread
        other._sampling = sampling
        return other

    def chat(self, prompt: Prompt) -> Chat:
        return _TokenChat(prompt)

    async def reply(self, chat: Chat, caller: Caller) -> Turn:
        assert isinstance(chat, _TokenChat)
        if self._refusal and chat.prompt.tools:
            raise CallError(self._refusal, Remedy.STOP_RUN)
        started, retries = time.monotonic(), Retries(_MAX_ABORTS)
        asker = self.asker_of(caller.repeat) or self._stream
        prompt = await self._prompt(chat)
        caller.first_prompt = caller.first_prompt or len(prompt)

        def send(_: object) -> Awaitable[Turn]:
            return self._attempt(chat, prompt, caller, asker)

        while True:
            try:
                turn = await self.steering.take_turn(caller, lambda: self.steering.attempt(send))
                break
            except CallError as error:
                await asyncio.sleep(retries.delay(error, 0))
        name_calls(turn.calls, caller.calls)
        turn.latency_s = time.monotonic() - started
        return turn

    async def _prompt(self, chat: _TokenChat) -> list[int]:
        history, template, tools = chat.history, self._template, chat.prompt.tools

        async def render(turn: Turn, messages: Sequence[Message], prompting: bool) -> str:
            earlier = map(_blanked, chat.messages[: history.position])
            return template.render([*chat.system, *earlier, assistant_message(turn), *messages], tools, prompting)

        end = template.closing(history.ids)
        if end and (rest := await history.after_sample(render, end, template.first_token)) is not None:
            return [*history.ids, *template.encode(rest, after=end)]
        return template.encode(template.render(chat.system + chat.messages, tools, True))

    async def _attempt(self, chat: _TokenChat, prompt: list[int], caller: Caller, asker: Asker) -> Turn:
        history, sampling, budget = chat.history, self._sampling, self._policy.max_response_tokens
        sampled, limit = history.sampled_ids, sampling.max_tokens or DEFAULT_OUTPUT_TOKENS
        if budget is not None:
            limit = min(limit, caller.first_prompt + budget - len(prompt))
        request = TokenRequest(
            prompt + sampled,
            limit - len(sampled),
            1 if sampling.temperature is None else sampling.temperature,
            sampling.top_p or 1,
            seed_after(request_seed(caller), len(sampled)),
            f"{caller.seed:x}-{caller.repeat}",
            asker.context,
            len(sampled),
        )
        sample = Sample([], [], "overflow")
        if request.max_tokens > 0:
            sample = Sample(*await call_generate(partial(self._policy.generate, request), self._thread, asker.loop))
        logprobs = [] if sample.logprobs is None else sample.logprobs
        span = Span(list(map(int, sample.token_ids)), list(map(float, logprobs)), sample.policy_version)
        if sample.finish == "abort":
            # A special token may be the one that ends a turn, and nothing can follow that.
            usable = 0 < len(span.ids) == len(span.logprobs) and not end_text(self._policy.tokenizer, span.ids)
            raise history.interrupt(prompt, span) if usable else aborted("the policy said abort")
        if sample.finish == "overflow":
            if not sampled:
                return Turn("", [], "overflow", Usage(), cost_usd=0.0)
            span = Span([], [])
        tokens, cut = history.joined(prompt, span), sample.finish != "stop"
        ids, decode = tokens.output_ids, self._template.decode
        end = end_text(self._policy.tokenizer, ids)
        written = Written(decode(ids).removesuffix(end), end, decode(prompt[-PROMPT_END:]), chat.prompt.tools, ids)
        turn = await read(self._parse, written, cut=cut)
        turn.text = self._template.without_special(turn.text, ids)
        turn.finish, turn.usage, turn.tokens = "length" if cut else "stop", Usage(len(prompt), len(ids)), tokens
        turn.cost_usd, turn.policy_version = 0.0, sample.policy_version
        return turn

    async def _parse_as_given(self, written: Written) -> Message:
        assert self._policy.parse
        ids = self._template.encode(written.text + written.end) if written.ids is None else written.ids
        tools = {"tools": list(written.tools)} if self._parse_takes_tools else {}
        message: Message = await call_parse(partial(self._policy.parse, ids, **tools))
        return message


def _blanked(message: Message) -> Message:
    """Some templates raise on what a model may write, and only the form of its earlier turns matters to the next."""
    if message["role"] != "assistant":
        return message
    return {**message, "content": "" if message.get("tool_calls") else ".", "reasoning": None}


async def offers_tools(plan: Plan) -> bool:
    """Whether the default agent has tools in the first task of any suite."""
    for cell, selection in zip(plan.job.cells, plan.selections, strict=True):
        is_default = cell.strategy.use == "tool-calling"
        if is_default and await offered_tools(load_suite(cell.source), selection.task_ids[0], plan.seed):
            return True
    return False
