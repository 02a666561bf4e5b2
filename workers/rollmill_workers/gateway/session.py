"""One trial behind the gateway: its token, its calls under way, and what its program is told."""

import asyncio
import secrets
import socket
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar
from weakref import WeakSet

from aiohttp import web

from rollmill_envs.content import Parts, images_in, with_mentions_shown
from rollmill_envs.protocol import Message
from rollmill_envs.running.sandboxed import sandbox_of
from rollmill_workers.gateway.clock import Clock, is_retried
from rollmill_workers.gateway.fronts.front import OVERFLOW, Asked, Refusal
from rollmill_workers.gateway.history import History
from rollmill_workers.gateway.translation import keywords_for
from rollmill_workers.models.chat import Chat
from rollmill_workers.models.turn import ON_THE_WIRE, Caller, ToolCall, Turn
from rollmill_workers.models.wire.codec import encode
from rollmill_workers.trial.agent_model import DELAYED, AgentModel, Reply
from rollmill_workers.trial.api import Trial
from rollmill_workers.trial.crashes import AgentFailed, ContextOverflow
from rollmill_workers.trial.episode import Episode
from rollmill_workers.trial.events import AGENT, NONE, Action, End, ModelCall, Request
from rollmill_workers.trial.replay import Checked, Diverged
from rollmill_workers.trial.setup import Sampler
from rollmill_workers.trial.stalls import MATERIAL, STALLED

T = TypeVar("T")

SPEAK = "send_message_to_user"
_SPEAK_SCHEMA = {
    "name": SPEAK,
    "description": "Say something to the user, and get their answer. This is the only way to reach them.",
    "parameters": {"type": "object", "properties": {"message": {"type": "string"}}, "required": ["message"]},
}
_TOO_LONG = "prompt is too long: it exceeds this model's maximum context length."
"""In the words for which clients of either provider look."""
_KEPT_REPLIES = 16


class Server(Protocol):
    port: int

    async def serve_also(self, listener: socket.socket) -> asyncio.Server: ...

    async def catch_up(self) -> None: ...


def episode_over() -> Refusal:
    return Refusal(410, "episode_over", "The episode is over.")


def is_connected(request: web.BaseRequest) -> bool:
    return request.transport is not None and not request.transport.is_closing()


@dataclass(eq=False, slots=True)
class Call:
    """A model call, which outlives the connection that asked for it."""

    digest: int
    task: asyncio.Task[Turn | Refusal]
    request: web.BaseRequest | None = None
    """The latest that waits for it."""
    attempt: int = 0
    """That request's number, as its client counts."""
    in_background: bool = False
    """The program has had another reply while it still waited for this one."""
    asked_at: float = 0.0
    lost_in_a_stall: bool = False

    @property
    def is_awaited(self) -> bool:
        return self.request is not None and is_connected(self.request)


class _Model(AgentModel):
    __slots__ = ("_clock", "_delayed", "_under_way")

    def __init__(self, episode: Episode, clock: Clock) -> None:
        super().__init__(episode, AGENT)
        self._owner, self._clock = None, clock
        self._under_way: dict[object, tuple[Caller, float]] = {}
        self._delayed: WeakSet[Any] = WeakSet()

    def was_delayed(self, task: object) -> bool:
        """The call that this task made was retried, or has spent a good part of its time in our queues."""
        if task not in self._under_way:
            return task in self._delayed
        caller, started = self._under_way[task]
        return caller.waiting != ON_THE_WIRE or caller.delayed_s > MATERIAL * (time.monotonic() - started)

    async def _call(self, sampler: Sampler, chat: Chat, caller: Caller) -> Turn:
        clock, task = self._clock, asyncio.current_task(self._episode.loop)
        self._under_way[task] = caller, time.monotonic()
        clock.callers.append(caller)
        try:
            turn = await super()._call(sampler, chat, caller)
        finally:
            if self.was_delayed(task):
                self._delayed.add(task)
            del self._under_way[task]
            clock.callers = [other for other in clock.callers if other is not caller]
        clock.models_s += turn.latency_s * is_retried(caller)
        return turn

    async def _stored(self, key: int, messages: Any) -> ModelCall | None:
        self._clock.replaying += 1
        try:
            return await super()._stored(key, messages)
        finally:
            self._clock.replaying -= 1

    def _prepare(self, *arguments: Any) -> tuple[Any, Request]:
        conversation, request = super()._prepare(*arguments)
        request.models_s = 0.0
        return conversation, request

    def _reply(self, conversation: Any, call: ModelCall, stored: ModelCall | None) -> Reply:
        assert call.request
        if stored and stored.request and stored.request.models_s is not None:
            self._clock.models_s = stored.request.models_s
        call.request.models_s = self._clock.models_s
        return super()._reply(conversation, call, stored)


class Session:
    """Its `base_url`, `api_key`, `mcp_url` and `model` are what `trial.gateway` offers."""

    def __init__(self, trial: Trial, episode: Episode, gateway: Server, on_close: Callable[[], object]) -> None:
        self.api_key = f"rollmill-{secrets.token_hex(16)}"
        self.gateway = gateway
        self.root_url = f"http://127.0.0.1:{gateway.port}/{episode.lease.trial_id}"
        self.base_url, self.mcp_url = f"{self.root_url}/v1", f"{self.root_url}/{self.api_key}/mcp"
        self.model = episode.setup.samplers[AGENT].name
        self.episode, self._trial, self._on_close = episode, trial, on_close
        self.heard_from = asyncio.Event()
        self.was_turned_away = self.has_used_its_key = False
        self.stop_program: Callable[[], Awaitable[str]] | None = None
        """Ends a program's processes, and gives its output."""
        self.clock = Clock(episode.watch)
        self._model, self._history, self._context = _Model(episode, self.clock), History(), copy_context()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._tool_calls: dict[asyncio.Task[Any], tuple[str, web.BaseRequest]] = {}
        self._tool_names: dict[str, str] = {}
        """Of all calls over MCP, by the ids that their clients gave them."""
        self._undelivered: list[Call] = []
        self._delivered: deque[Call] = deque(maxlen=_KEPT_REPLIES)
        self.refusal: Refusal | None = None
        """Of the latest request for a model."""
        self._has_spoken = self.closed = False
        """The model's latest reply called no tool, so that its work may be done."""
        self._may_have_unread = False
        """The agent ended right after a stall."""

    @property
    def runs_the_models_commands(self) -> bool:
        is_at_work = self.stop_program and self.heard_from.is_set() and not self.closed
        return bool(is_at_work and sandbox_of(self.episode.env))

    # Model calls

    def call_for(self, digest: int, request: web.BaseRequest, asked: Asked) -> Call:
        """The call that answers a request. One that is sent again for want of its reply is the same call."""
        self._refuse_if_given_up()
        count = request.headers.get("x-stainless-retry-count", "")
        attempt = int(count) if count.isdecimal() and len(count) < 9 else 0
        for other in self._undelivered:
            other.in_background &= other.is_awaited
        same = [call for call in self._undelivered if call.digest == digest and not call.is_awaited]
        if attempt and not same:
            # The client may have given up on a connection that is still open, or just as its reply was written.
            known = (*self._undelivered, *reversed(self._delivered))
            same = [call for call in known if call.digest == digest and call.attempt < attempt]
        if not same:
            same = [Call(digest, self._start(self._chat(asked)))]
            self._undelivered += same
        same[0].request, same[0].attempt, same[0].asked_at = request, attempt, self.episode.setup.stalls.beat_at
        return same[0]

    def lost(self, call: Call) -> None:
        """Its client has gone, and may yet send it again."""
        call.lost_in_a_stall |= self.episode.setup.stalls.held_up(call.asked_at)

    def lost_unread(self, since: float) -> None:
        """A client has gone before all of its request was read, so nothing can tell whether it is sent again."""
        if (self._may_have_unread or not self.closed) and self.episode.setup.stalls.held_up(since):
            self.episode.abort(AgentFailed(STALLED))

    def delivered(self, call: Call) -> None:
        self._undelivered = [other for other in self._undelivered if other is not call]
        for other in self._undelivered:
            other.in_background |= other.is_awaited
        if call not in self._delivered:
            self._delivered.append(call)
        call.request = None

    async def _chat(self, asked: Asked) -> Turn | Refusal:
        episode = self.episode
        try:
            keywords = keywords_for(asked, episode.setup.samplers[AGENT].api)
            await self._model.chat(
                self._history.restored(self._with_prompt_images(asked.messages)), asked.tools, **keywords
            )
        except ContextOverflow:
            self.refusal = Refusal(400, OVERFLOW, _TOO_LONG)
            self._has_spoken = True
            return self.refusal
        except Refusal as refusal:
            self.refusal = refusal
            return refusal
        except Exception as error:
            episode.abort(error)
            return episode_over()
        position = self._model.latest
        turn = episode.turn_at(position)
        assert turn
        self._history.add(position, turn)
        self.refusal, self._has_spoken = None, not turn.calls
        return turn

    def _with_prompt_images(self, messages: list[Message]) -> list[Message]:
        """A program is given its prompt as text that mentions each image. The model gets the images in those places."""
        if not (images := [part for one in self.episode.opening for part in images_in(one.get("content"))]):
            return messages
        return with_mentions_shown(messages, images)

    # Tools

    def tools(self) -> list[Any]:
        functions = [schema["function"] for schema in self.episode.tools.schemas]
        return functions + [_SPEAK_SCHEMA] * self._may_speak

    @property
    def _may_speak(self) -> bool:
        return self.episode.env.has_user and all(s["function"]["name"] != SPEAK for s in self.episode.tools.schemas)

    async def call_tool(
        self, name: str, arguments: dict[str, Any], call_id: str, request: web.BaseRequest
    ) -> tuple[str | Parts, bool]:
        """The result's content, and whether it is an error."""
        self._refuse_if_given_up()
        self._tool_calls[task := self._start(self._call_tool(name, arguments))] = name, request
        self._tool_names[call_id] = name
        try:
            await asyncio.wait([task])
            self._refuse_if_given_up()
        finally:
            del self._tool_calls[task]
        return (str(episode_over()), True) if task.cancelled() else task.result()

    async def _call_tool(self, name: str, arguments: dict[str, Any]) -> tuple[str | Parts, bool]:
        text = encode(arguments).decode()
        if name == SPEAK and self._may_speak:
            if not isinstance(words := arguments.get("message"), str):
                return f"Error: {SPEAK} takes a `message`.", True
            position, _ = self.call_behind(name, text) or (NONE, None)
            answer = await self.episode.act(Action(None, words, None, position))
            return (str(episode_over()), True) if answer is None else (answer["content"], False)
        # A tool's error is a result like any other. Some clients raise on one that is flagged, or reword it.
        return (await self._trial.call({"name": name, "arguments": text}))["content"], False

    def call_behind(self, name: str, arguments: str) -> tuple[int, ToolCall] | None:
        return self._history.take_call(name, arguments)

    def cancelled(self, call_id: str) -> None:
        """Its client has given up on a request, perhaps just as the result went out."""
        if name := self._tool_names.get(call_id):
            self._gave_up_on(name)

    def _refuse_if_given_up(self) -> None:
        for name, request in self._tool_calls.values():
            if not is_connected(request):
                self._gave_up_on(name)

    def _gave_up_on(self, tool: str) -> None:
        """A client that times out goes on with an error of its own, in place of the result that the tool does give."""
        if not self.closed:
            self.episode.abort(AgentFailed(f"The agent stopped waiting for {tool}. Raise its MCP time limit."))

    # The end

    def explain(self, end: End) -> End:
        """How the episode ended, given what the agent was last told."""
        refusal = self.refusal
        self._may_have_unread = end.stop_reason != "timeout" and self.episode.setup.stalls.held_up(time.monotonic())
        if refusal and refusal.code == OVERFLOW:
            return End("context_overflow") if end.traceback else end
        if refusal and (end.traceback or not self._has_spoken):
            raise AgentFailed(f"The agent ended after the gateway refused its request: {refusal}")
        if end.traceback and self.was_turned_away and not self.has_used_its_key:
            raise AgentFailed("The agent failed, and none of its model calls had the trial's token as its API key.")
        return end

    async def _refuse_if_unread(self) -> None:
        """What arrives once the agent has ended was sent before, and it did without the answer."""
        was_asked = bool(self._undelivered)
        self.heard_from.clear()
        await self.gateway.catch_up()
        if was_asked or self.heard_from.is_set():
            self.episode.abort(AgentFailed(STALLED))

    async def close(self) -> str | None:
        self._refuse_if_given_up()
        for call in self._undelivered:
            if call.is_awaited or call.in_background:
                continue
            if self._model.was_delayed(call.task):
                self.episode.abort(AgentFailed(f"{DELAYED.capitalize()}. Raise its time limit."))
            elif call.lost_in_a_stall or self.episode.setup.stalls.held_up(call.asked_at):
                self.episode.abort(AgentFailed(STALLED))
        self.closed = True
        for task in self._tasks:
            task.cancel()
        try:
            if self._may_have_unread:
                await self._refuse_if_unread()
        finally:
            self._on_close()
            output = await self.stop_program() if self.stop_program else None
        return output

    def _start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = self.episode.loop.create_task(_unless_replay_stops(work), context=self._context.copy())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        if self.closed:
            task.cancel()
        task.add_done_callback(lambda _: work.close())  # in case it never began
        return task


async def _unless_replay_stops(work: Awaitable[T]) -> T:
    try:
        return await work
    except (Diverged, Checked):  # the episode has been told
        raise asyncio.CancelledError from None
