"""A worker's gateway: HTTP on loopback, where a token opens one trial until that trial ends."""

import asyncio
import socket
import time
from contextlib import ExitStack, closing, suppress
from contextvars import Context
from hmac import compare_digest
from importlib.util import find_spec
from typing import TYPE_CHECKING

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError
from xxhash import xxh3_64_intdigest

from rollmill_workers.gateway.blocking_clients import refusing_blocking_clients
from rollmill_workers.gateway.fronts.chat import ChatFront
from rollmill_workers.gateway.fronts.front import Asked, Front, Refusal, unsupported
from rollmill_workers.gateway.fronts.messages import MessagesFront
from rollmill_workers.gateway.fronts.responses import ResponsesFront
from rollmill_workers.gateway.session import Call, Session, episode_over, is_connected
from rollmill_workers.logs import current_trial
from rollmill_workers.models.turn import Turn
from rollmill_workers.models.wire.codec import decode_loosely, encode, mend
from rollmill_workers.trial.api import Trial
from rollmill_workers.trial.crashes import AgentFailed
from rollmill_workers.trial.episode import Episode

if TYPE_CHECKING:
    from rollmill_workers.gateway.mcp_server import McpServer

MAX_BODY_BYTES = 32 << 20
_FRONTS: dict[str, type[Front]] = {
    "chat/completions": ChatFront,
    "responses": ResponsesFront,
    "messages": MessagesFront,
}
_LOOK_S = 0.25
_LONGEST_SILENCE_S = 15.0
_NO_RETRY = {"x-should-retry": "false"}
_MISSHAPEN = (KeyError, TypeError, AttributeError, ValueError, RecursionError)


class Gateway:
    def __init__(self) -> None:
        self._sessions: dict[str, Session] = {}
        self._held = ExitStack()
        self._listener = self._held.enter_context(socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN))
        self.port: int = self._listener.getsockname()[1]
        self._held.enter_context(refusing_blocking_clients(self.port, self._fail_current_trial))
        self._server = web.Server(self._handle, access_log=None)
        self._mcp: McpServer | None = None
        if find_spec("mcp"):  # now, since the import takes a good part of some clients' time limit
            from rollmill_workers.gateway import mcp_server

            self._mcp = mcp_server.McpServer(MAX_BODY_BYTES)
        # Outside the context of the trial that happened to come first.
        self._serving = asyncio.get_running_loop().create_task(self._serve(), context=Context())

    def open(self, trial: Trial, episode: Episode) -> Session:
        trial_id = episode.lease.trial_id
        session = self._sessions[trial_id] = Session(trial, episode, self, lambda: self._sessions.pop(trial_id))
        return session

    async def serve_also(self, listener: socket.socket) -> asyncio.Server:
        """For a sandbox, whose loopback is its own."""
        loop = asyncio.get_running_loop()
        return await loop.create_task(loop.create_server(self._server, sock=listener), context=Context())

    async def catch_up(self) -> None:
        """Wait until the requests that have arrived are read. Connections are accepted in order, so one more tells."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        with closing(writer):
            writer.write(b"GET / HTTP/1.0\r\n\r\n")
            await reader.read()

    async def close(self) -> None:
        self._serving.cancel()
        await asyncio.wait([self._serving])
        self._held.close()

    def _fail_current_trial(self, reason: str) -> None:
        if (trial := current_trial.get(None)) and (session := self._sessions.get(trial[1])):
            session.episode.abort(AgentFailed(reason))

    async def _serve(self) -> None:
        runner = web.ServerRunner(self._server, shutdown_timeout=0.1)
        await runner.setup()
        try:
            async with self._mcp.running() if self._mcp else asyncio.TaskGroup():
                await web.SockSite(runner, self._listener, backlog=socket.SOMAXCONN).start()
                await asyncio.Event().wait()
        finally:
            await runner.cleanup()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        trial_id, _, path = request.path.strip("/").partition("/")
        in_url, is_mcp = path.removesuffix("/mcp"), path.endswith("/mcp")
        path = path.removeprefix("v1/").removeprefix("v1/")  # Anthropic's SDK adds its own to a base_url
        session = self._sessions.get(trial_id)
        front = _FRONTS.get(path, MessagesFront if path.startswith("messages") else ChatFront)(
            session.model if session else ""
        )
        headers = request.headers
        given = [in_url] if is_mcp else [headers.get("Authorization", "").rpartition(" ")[2]]
        given += [headers.get("x-api-key", ""), headers.get("api-key", "")]
        if not (session and any(compare_digest(ascii(token), ascii(session.api_key)) for token in given)):
            if session:
                session.was_turned_away = True
            return _error(front, Refusal(401, "invalid_api_key", "This token does not open a live trial here."))
        session.heard_from.set()
        session.has_used_its_key |= not is_mcp
        try:
            if is_mcp:
                return await self._serve_mcp(request, session, await _body(request, session))
            if request.method == "GET" and path == "models":
                model = {"id": session.model, "object": "model", "created": 0, "owned_by": "rollmill"}
                return web.json_response({"object": "list", "data": [model]})
            if request.method != "POST" or path not in _FRONTS:
                raise Refusal(404, "unknown_url", str(unsupported(f"{request.method} /v1/{path[:100]}")))
            return await _answer(request, session, front, await _body(request, session))
        except Refusal as refusal:
            if refusal.status != 410 and not is_mcp:
                session.refusal = refusal
            return _error(front, refusal)
        except (ConnectionError, HttpProcessingError, web.RequestPayloadError):
            return web.Response(status=400)  # the client has gone, or speaks no HTTP
        except Exception as error:  # ours, so it must not become the agent's score
            if not session.closed:
                session.episode.abort(error)
            return _error(front, episode_over())

    async def _serve_mcp(self, request: web.BaseRequest, session: Session, body: bytes) -> web.StreamResponse:
        if self._mcp is None:
            session.episode.abort(AgentFailed("Serving the tools over MCP needs `pip install 'rollmill[mcp]'`."))
            raise episode_over()
        return await self._mcp.handle(request, session, body)


async def _body(request: web.BaseRequest, session: Session) -> bytes:
    body, since = bytearray(), session.episode.setup.stalls.beat_at
    try:
        while max(len(body), request.content_length or 0) <= MAX_BODY_BYTES:
            if not (block := await request.content.readany()):
                return bytes(body)
            body += block
    except ConnectionError:
        session.lost_unread(since)
        raise
    raise Refusal(413, "request_too_large", f"The request has more than {MAX_BODY_BYTES >> 20} MiB.")


async def _answer(request: web.BaseRequest, session: Session, front: Front, body: bytes) -> web.StreamResponse:
    asked, streamed = _read(front, body)
    call = session.call_for(xxh3_64_intdigest(encode(asked)), request, asked)  # not of ids, or of `stream`
    del body, asked
    kind = {"Content-Type": "text/event-stream" if streamed else "application/json"}
    try:
        begun = await _wait(request, session, call, front if streamed else None, kind)
        if not is_connected(request):
            raise ConnectionResetError
    except ConnectionError:
        session.lost(call)
        raise
    outcome = episode_over() if call.task.cancelled() else call.task.result()
    if begun and isinstance(outcome, Refusal) and not streamed:
        # It is too late for a status. The client takes this for a lost connection, and its next try gets the error.
        assert request.transport
        request.transport.abort()
        raise ConnectionResetError
    session.delivered(call)
    if begun:
        await begun.write_eof(_rest(front, outcome, streamed))
        return begun
    if isinstance(outcome, Refusal):
        return _error(front, outcome)
    return web.Response(body=(front.opening() if streamed else b"") + _rest(front, outcome, streamed), headers=kind)


def _read(front: Front, body: bytes) -> tuple[Asked, bool]:
    try:
        try:
            fields = msgspec.json.decode(body)
        except msgspec.DecodeError:  # JavaScript writes half a surrogate pair as it is
            fields = mend(decode_loosely(body))
        asked = front.parse(fields)
        if not asked.messages:
            raise ValueError("it has no messages")
    except _MISSHAPEN as error:
        problem = f"it lacks {error}, or cannot have it" if isinstance(error, KeyError) else str(error)
        raise Refusal(400, "invalid_request", f"The request does not follow its API: {problem[:200]}.") from None
    return asked, bool(fields.get("stream"))


async def _wait(
    request: web.BaseRequest, session: Session, call: Call, stream: Front | None, headers: dict[str, str]
) -> web.StreamResponse | None:
    """Keep the client from giving up, with events that say nothing or with the blanks that JSON allows.

    That begins the response, so it is put off for as long as is safe.
    """
    patience_s = _patience_s(request)
    response, started = None, time.monotonic()
    while not (await asyncio.wait([call.task], timeout=patience_s or _LOOK_S))[0] and is_connected(request):
        if response is None and (
            patience_s or session.clock.is_held_up or time.monotonic() - started > _LONGEST_SILENCE_S
        ):
            response = web.StreamResponse(headers=headers)
            await response.prepare(request)
            await response.write(stream.opening() if stream else b" ")
        elif response is not None:
            await response.write(stream.keep_alive() if stream else b" ")
    return response


def _patience_s(request: web.BaseRequest) -> float | None:
    """A third of the time limit that the providers' SDKs state."""
    with suppress(ValueError):
        limit_s = float(
            request.headers.get("x-stainless-read-timeout") or request.headers.get("x-stainless-timeout", "")
        )
        return min(_LONGEST_SILENCE_S, max(0.05, limit_s / 3))
    return None


def _rest(front: Front, outcome: Turn | Refusal, streamed: bool) -> bytes:
    if isinstance(outcome, Refusal):
        return front.error_event(outcome)
    return front.events(outcome) if streamed else encode(front.document(outcome))


def _error(front: Front, refusal: Refusal) -> web.Response:
    body = encode(front.error(refusal))
    return web.Response(status=refusal.status, body=body, content_type="application/json", headers=_NO_RETRY)
