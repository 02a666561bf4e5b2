"""One trial behind the gateway: its token, its calls under way, and what its program is told."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any, TypeVar

from aiohttp import web

from rollmill_workers.gateway.fronts.front import OVERFLOW, Asked, Refusal
from rollmill_workers.gateway.history import History
from rollmill_workers.gateway.translation import keywords_for
from rollmill_workers.models.chat import Chat
from rollmill_workers.models.turn import ON_THE_WIRE, Caller, ToolCall, Turn
from rollmill_workers.models.wire.codec import encode
from rollmill_workers.trial.agent_model import AgentModel
from rollmill_workers.trial.api import Trial
from rollmill_workers.trial.episode import AgentFailed, ContextOverflow, Episode
from rollmill_workers.trial.events import AGENT, NONE, Action, End, ModelCall, Request
from rollmill_workers.trial.setup import Sampler

T = TypeVar("T")

SPEAK = "send_message_to_user"
_SPEAK_SCHEMA = {
    "name": SPEAK,
    "description": "Say something to the user, and get their answer. This is the only way to reach them.",
    "parameters": {"type": "object", "properties": {"message": {"type": "string"}}, "required": ["message"]},
}
_TOO_LONG = "prompt is too long: it exceeds this model's maximum context length."
"""In the words for which clients of either provider look."""


def over() -> Refusal:
    return Refusal(410, "episode_over", "The episode is over.")


def is_connected(request: web.BaseRequest) -> bool:
    return request.transport is not None and not request.transport.is_closing()


@dataclass(eq=False)
class Call:
    """A model call, which outlives the connection that asked for it."""

    digest: int
    task: asyncio.Task[Turn | Refusal]
    request: web.BaseRequest
    """The latest that waits for it."""


class _Model(AgentModel):
    __slots__ = ("callers", "replayed_s")

    def __init__(self, episode: Episode) -> None:
        super().__init__(episode, AGENT)
        self._owner = None
        self.callers: list[Caller] = []
        self.replayed_s = 0.0

    async def _call(self, sampler: Sampler, chat: Chat, caller: Caller) -> Turn:
        self.callers.append(caller)
        try:
            return await super()._call(sampler, chat, caller)
        finally:
            self.callers = [other for other in self.callers if other is not caller]

    async def _stored(self, key: int, messages: Any) -> ModelCall | None:
        stored = await super()._stored(key, messages)
        if stored and stored.turn and self._episode.pending == 1:
            self.replayed_s += stored.turn.latency_s
        return stored

    def _prepare(self, *arguments: Any) -> tuple[Any, Request]:
        conversation, request = super()._prepare(*arguments)
        request.by_gateway = True
        return conversation, request


class Session:
    """Its `base_url`, `api_key`, `mcp_url` and `model` are what `trial.gateway` offers."""

    def __init__(self, trial: Trial, episode: Episode, origin: str, on_close: Callable[[], object]) -> None:
        self.api_key = f"rollmill-{secrets.token_hex(16)}"
        self.root_url = f"{origin}/{episode.lease.trial_id}"
        self.base_url, self.mcp_url = f"{self.root_url}/v1", f"{self.root_url}/{self.api_key}/mcp"
        self.model = episode.setup.samplers[AGENT].name
        self.episode, self._trial, self._on_close = episode, trial, on_close
        self.heard_from = asyncio.Event()
        self.stop_program: Callable[[], Awaitable[str]] | None = None
        """Ends a program's processes, and gives its output."""
        self._model, self._history, self._context = _Model(episode), History(), copy_context()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._tool_calls: dict[asyncio.Task[Any], tuple[str, Callable[[], bool]]] = {}
        self._undelivered: list[Call] = []
        self._delivered: Call | None = None
        self._refusal: Refusal | None = None
        """Of the latest request for a model."""
        self._answered = self.closed = False

    # Model calls

    def call_for(self, digest: int, request: web.BaseRequest, asked: Asked) -> Call:
        """The call that answers a request. One that is sent again for want of its reply is the same call."""
        self._refuse_if_given_up()
        for call in self._undelivered:
            if call.digest == digest and not is_connected(call.request):
                break
        else:
            # The client may have given up on a connection that is still open, or just as its reply was written.
            is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
            known = [*self._undelivered, *filter(None, [self._delivered])] if is_retry else []
            if not (same := [call for call in known if call.digest == digest]):
                self._undelivered.append(Call(digest, self._start(self._chat(asked)), request))
            call = (same or self._undelivered[-1:])[0]
        call.request = request
        return call

    def delivered(self, call: Call) -> None:
        self._undelivered = [other for other in self._undelivered if other is not call]
        self._delivered = call

    def refused(self, refusal: Refusal) -> None:
        self._refusal = refusal

    async def _chat(self, asked: Asked) -> Turn | Refusal:
        episode = self.episode
        try:
            keywords = keywords_for(asked, episode.setup.samplers[AGENT].api)
            await self._model.chat(self._history.restored(asked.messages), asked.tools, **keywords)
        except ContextOverflow:
            self._refusal = Refusal(400, OVERFLOW, _TOO_LONG)
            self._answered = True
            return self._refusal
        except Refusal as refusal:
            self._refusal = refusal
            return refusal
        except Exception as error:
            episode.abort(error)
            return over()
        position = self._model.latest
        turn = episode.turn_at(position)
        assert turn
        self._history.add(position, turn)
        self._refusal, self._answered = None, True
        return turn

    @property
    def is_held_up(self) -> bool:
        """A call of this trial, of any role, waits for quota, a retry or the end of a pause."""
        callers = [*self._model.callers, *filter(None, [self.episode.watch.caller])]
        return any(caller.waiting != ON_THE_WIRE for caller in callers)

    @property
    def replayed_s(self) -> float:
        """How long the model took over the replies that came from the record."""
        return self._model.replayed_s

    # Tools

    def tools(self) -> list[Any]:
        functions = [schema["function"] for schema in self.episode.tools.schemas]
        return functions + [_SPEAK_SCHEMA] * self._may_speak

    @property
    def _may_speak(self) -> bool:
        return self.episode.env.has_user and all(s["function"]["name"] != SPEAK for s in self.episode.tools.schemas)

    async def call_tool(self, name: str, arguments: dict[str, Any], is_awaited: Callable[[], bool]) -> tuple[str, bool]:
        """The result's text, and whether it is an error."""
        self._refuse_if_given_up()
        self._tool_calls[task := self._start(self._call_tool(name, arguments))] = name, is_awaited
        try:
            await asyncio.wait([task])
            self._refuse_if_given_up()
        finally:
            del self._tool_calls[task]
        return (str(over()), True) if task.cancelled() else task.result()

    async def _call_tool(self, name: str, arguments: dict[str, Any]) -> tuple[str, bool]:
        text = encode(arguments).decode()
        if name == SPEAK and self._may_speak:
            if not isinstance(words := arguments.get("message"), str):
                return f"Error: {SPEAK} takes a `message`.", True
            position, _ = self.call_behind(name, text) or (NONE, None)
            answer = await self.episode.act(Action(None, words, None, position))
            return (str(over()), True) if answer is None else (answer["content"], False)
        # A tool's error is a result like any other. Some clients raise on one that is flagged, or reword it.
        return (await self._trial.call({"name": name, "arguments": text}))["content"], False

    def call_behind(self, name: str, arguments: str) -> tuple[int, ToolCall] | None:
        return self._history.take_call(name, arguments)

    def _refuse_if_given_up(self) -> None:
        """A client that times out goes on with an error of its own, in place of the result that the tool does give."""
        for name, is_awaited in () if self.closed else self._tool_calls.values():
            if not is_awaited():
                self.episode.abort(AgentFailed(f"The agent stopped waiting for {name}. Raise its MCP time limit."))

    # The end

    def explain(self, end: End) -> End:
        """How the episode ended, given what the agent was last told."""
        refusal = self._refusal
        if refusal and refusal.code == OVERFLOW:
            return End("context_overflow") if end.traceback else end
        if refusal and (end.traceback or not self._answered):
            raise AgentFailed(f"The agent ended after the gateway refused its request: {refusal}")
        return end

    async def close(self) -> str | None:
        self._refuse_if_given_up()
        self.closed = True
        self._on_close()
        for task in self._tasks:
            task.cancel()
        return await self.stop_program() if self.stop_program else None

    def _start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = self.episode.loop.create_task(work, context=self._context.copy())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        if self.closed:
            task.cancel()
        return task
