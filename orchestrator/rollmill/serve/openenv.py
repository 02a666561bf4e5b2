"""OpenEnv's protocol: reset, step and state as JSON messages on a WebSocket, with one episode at a time on each.

A client is sent what a model would see, and the reward. Checks, expected state and error texts stay here.
"""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from importlib.metadata import version
from typing import Annotated, Any, Literal

import msgspec
import structlog
from aiohttp import WSMsgType, web
from msgspec import Meta, Struct

from rollmill.serve.episodes import Episodes, RemoteTrial
from rollmill_envs.errors import InfrastructureError, InputError
from rollmill_envs.protocol import Message
from rollmill_workers.models.apis.dialect import text_of
from rollmill_workers.models.chat import MessageChat
from rollmill_workers.models.turn import ToolCall, Turn, Usage
from rollmill_workers.models.wire.codec import encode
from rollmill_workers.rows import ErrorRow, Row

MAX_MESSAGE_BYTES = 16 << 20


class _Envelope(Struct):
    type: str
    data: dict[str, Any] = {}


class _Reset(Struct, forbid_unknown_fields=True):
    task_id: str | int | None = None
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None
    episode_id: Annotated[str, Meta(max_length=255)] | None = None


class _Function(Struct):
    name: str
    arguments: str | dict[str, Any] = {}


class _Call(Struct):
    function: _Function
    id: str = ""


class Action(Struct):
    """An assistant message in OpenAI chat form or, for short, one call's `tool_name` and `arguments`."""

    content: str | None = None
    tool_calls: list[_Call] | None = None
    tool_name: str | None = None
    arguments: str | dict[str, Any] = {}


class Observation(Struct, omit_defaults=True):
    messages: list[Message]
    """What was said since the action. After a reset: the system message and the opening."""
    text: str
    """The last of those messages' content."""
    tools: list[dict[str, Any]] | None = None
    """After a reset."""
    history: list[Message] | None = None
    """The whole conversation, when the environment has rewritten it."""
    stop_reason: str | None = None
    passed: bool | None = None


class State(Struct):
    episode_id: str | None = None
    step_count: int = 0
    suite: str | None = None
    task_id: str | None = None
    done: bool = False


_Code = Literal["INVALID_JSON", "UNKNOWN_TYPE", "VALIDATION_ERROR", "EXECUTION_ERROR", "SESSION_ERROR"]


class _Refused(Exception):
    def __init__(self, code: _Code, message: str) -> None:
        super().__init__(message)
        self.code = code


class _Session:
    def __init__(self, episodes: Episodes) -> None:
        self._episodes = episodes
        self.held = AsyncExitStack()
        self._episode: RemoteTrial | None = None
        self._state = State()
        self._chat: object = None

    async def answer(self, envelope: _Envelope) -> dict[str, Any]:
        match envelope.type:
            case "reset":
                return await self._reset(msgspec.convert(envelope.data, _Reset))
            case "step":
                return await self._step(msgspec.convert(envelope.data, Action))
            case "state":
                return {"type": "state", "data": self._state}
        raise _Refused("UNKNOWN_TYPE", "a message's type is reset, step, state or close.")

    async def _reset(self, reset: _Reset) -> dict[str, Any]:
        await self._end()
        task = None if reset.task_id is None else str(reset.task_id)
        episode = self._episode = await self.held.enter_async_context(self._episodes.open(task, reset.seed))
        self._state = State(reset.episode_id or episode.lease.trial_id, 0, episode.suite, episode.lease.task_id)
        return await self._observe(await episode.advance())

    async def _step(self, action: Action) -> dict[str, Any]:
        if self._episode is None:
            raise _Refused("SESSION_ERROR", "no episode is under way: reset first.")
        calls = action.tool_calls or (
            [_Call(_Function(action.tool_name, action.arguments))] if action.tool_name else []
        )
        if action.content is None and not calls:
            raise _Refused("VALIDATION_ERROR", "an action has `content`, `tool_calls`, or `tool_name` and `arguments`.")
        made = [ToolCall(call.id, call.function.name, _text(call.function.arguments)) for call in calls]
        self._state.step_count += 1
        return await self._observe(await self._episode.advance(Turn(action.content or "", made, "stop", Usage())))

    async def _observe(self, event: MessageChat | Row | ErrorRow) -> dict[str, Any]:
        if not isinstance(event, MessageChat):
            await self._end()
        if isinstance(event, ErrorRow):
            structlog.get_logger().warning("an episode has no score", task=event.task_id, error=event.error)
            raise _Refused("EXECUTION_ERROR", f"the episode has no score ({event.kind}); the server's log says why.")
        messages: list[Message] = (
            msgspec.json.decode(event.messages) if isinstance(event, Row) else event.system + event.messages
        )
        if self._state.step_count:
            spoke = next(index for index in reversed(range(len(messages))) if messages[index]["role"] == "assistant")
            news = messages[spoke + 1 :]
        else:
            news = messages
        observation = Observation(news, text_of(news[-1].get("content")) if news else "")
        if isinstance(event, Row):
            observation.stop_reason, observation.passed = event.stop_reason, event.passed
        elif not self._state.step_count:
            observation.tools = [dict(tool) for tool in event.prompt.tools]
        elif event is not self._chat:
            observation.history = messages
        self._chat = event
        reward = event.reward if isinstance(event, Row) else None
        return {"type": "observation", "data": {"observation": observation, "reward": reward, "done": self._state.done}}

    async def _end(self) -> None:
        self._state.done, self._episode = self._episode is not None or self._state.done, None
        await self.held.aclose()


class OpenEnvRoutes:
    def __init__(self, episodes: Episodes) -> None:
        self._episodes = episodes

    def routes(self, problem: Callable[[], str | None]) -> list[web.RouteDef]:
        """`problem` says why the server is not healthy."""
        manifest = self._episodes.plan.manifest
        about = {
            "name": manifest.name,
            "description": "; ".join(f"{cell.suite}: {cell.tasks:,} tasks" for cell in manifest.cells),
            "version": version("rollmill"),
        }
        shapes = {"action": Action, "observation": Observation, "state": State}
        schemas = {name: msgspec.json.schema(shape) for name, shape in shapes.items()}
        documents = {"/health": {"status": "healthy"}, "/metadata": about, "/schema": schemas}

        async def document(path: str, _: web.Request) -> web.Response:
            if path == "/health" and (error := problem()):
                return web.json_response({"status": "unhealthy", "error": error}, status=503)
            return web.json_response(documents[path])

        return [web.get("/ws", self._converse), *(web.get(path, partial(document, path)) for path in documents)]

    async def _converse(self, request: web.Request) -> web.WebSocketResponse:
        socket, session = web.WebSocketResponse(max_msg_size=MAX_MESSAGE_BYTES), _Session(self._episodes)
        await socket.prepare(request)
        # An episode can take minutes to answer, and the client's pings are answered only while someone reads.
        inbox: asyncio.Queue[str | bytes] = asyncio.Queue(1)

        async def work() -> None:
            async with session.held:
                while reply := await _reply(session, await inbox.get()):
                    await socket.send_frame(encode(reply), WSMsgType.TEXT)
            await socket.close()

        async with asyncio.TaskGroup() as tasks:
            working = tasks.create_task(work())
            async for message in socket:
                if message.type is not WSMsgType.ERROR:
                    await inbox.put(message.data)
            working.cancel()
        return socket


async def _reply(session: _Session, text: str | bytes) -> dict[str, Any] | None:
    """None when the client says goodbye."""
    code: _Code
    try:
        envelope = msgspec.json.decode(text, type=_Envelope)
        return None if envelope.type == "close" else await session.answer(envelope)
    except _Refused as error:
        code, message = error.code, str(error)
    except (msgspec.ValidationError, InputError) as error:
        code, message = "VALIDATION_ERROR", str(error)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        code, message = "INVALID_JSON", str(error)
    except InfrastructureError as error:
        code, message = "SESSION_ERROR", str(error)
    return {"type": "error", "data": {"message": message, "code": code}}


def _text(arguments: str | dict[str, Any]) -> str:
    return arguments if isinstance(arguments, str) else encode(arguments).decode()
