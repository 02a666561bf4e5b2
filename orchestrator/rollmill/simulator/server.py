"""The simulated model's HTTP server: limits, latency and faults around the player's replies."""

import asyncio
import math
import socket
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from random import Random

import msgspec
from aiohttp import web

from rollmill.simulator.behaviour import Behaviour
from rollmill.simulator.catalogue import Suites
from rollmill.simulator.player import Player
from rollmill.simulator.rate_limits import RateLimiter, Refusal
from rollmill.simulator.request import BadRequest, Request, Trial, read_request
from rollmill.simulator.stats import Stats
from rollmill.simulator.stream import event, stream_of
from rollmill_envs.errors import InputError
from rollmill_workers.models.turn import TRIAL_HEADER, TURN_HEADER

_PATH = "/rollmill-simulated/v1"
_MAX_REQUEST_BYTES = 64 << 20


class Simulator:
    """The simulated model in the calling process."""

    def __init__(self, suites: Suites, behaviour: Behaviour = Behaviour()) -> None:  # noqa: B008
        self.behaviour = behaviour
        self.stats = Stats()
        self._player = Player(suites, behaviour)
        self._limiter = RateLimiter(behaviour.limits)
        self._fault_chances = [(kind, chance) for kind, chance in behaviour.faults if chance]
        self._failed_attempts: dict[tuple[Trial, int], int] = {}
        self._started = time.monotonic()

    @asynccontextmanager
    async def listen(self, port: int = 0) -> AsyncIterator[str]:
        """Serve on loopback, and give the base URL."""
        try:
            listener = socket.create_server(("127.0.0.1", port))
        except OSError as error:
            raise InputError(f"Cannot listen on port {port}: {error.strerror}. Choose another port.") from None
        app = web.Application(client_max_size=_MAX_REQUEST_BYTES)
        app.router.add_post(f"{_PATH}/chat/completions", self._complete)
        app.router.add_get(f"{_PATH}/stats", self._report)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.05)
        await runner.setup()
        try:
            await web.SockSite(runner, listener, backlog=4096).start()
            yield f"http://127.0.0.1:{listener.getsockname()[1]}{_PATH}"
        finally:
            await runner.cleanup()

    async def think(self, request: Request) -> None:
        """Wait before a reply. Tests override this to hold or to watch requests."""
        seconds, spread = self.behaviour.latency, self.behaviour.latency_spread
        if seconds and spread:
            seconds *= Random(f"{self.behaviour.seed} {request.trial} {request.turn}").lognormvariate(0, spread)
        if seconds:
            await asyncio.sleep(seconds)

    async def _report(self, _: web.Request) -> web.Response:
        return web.Response(body=msgspec.json.encode(self.stats, enc_hook=list), content_type="application/json")

    async def _complete(self, http: web.Request) -> web.StreamResponse:
        try:
            request = read_request(http.headers.get(TRIAL_HEADER), await http.read(), http.headers.get(TURN_HEADER, ""))
            stream = stream_of(request, self._player.reply(request))
        except BadRequest as error:
            return _error(400, "invalid_request_error", str(error))

        stats, now = self.stats, time.monotonic() - self._started
        refusal = self._limiter.admit(now, stats.in_flight, stream.input_tokens, stream.output_tokens)
        if refusal:
            stats.count(now, refused=True)
            return self._refuse(refusal)
        stats.count(now, input_tokens=stream.input_tokens, output_tokens=stream.output_tokens)
        stats.in_flight += 1
        stats.peak_in_flight = max(stats.peak_in_flight, stats.in_flight)
        try:
            return await self._answer(http, request, stream.events)
        except ConnectionError:  # The client hung up.
            return web.Response()
        finally:
            stats.in_flight -= 1

    async def _answer(self, http: web.Request, request: Request, events: list[bytes]) -> web.StreamResponse:
        fault = self._draw_fault(request)
        if fault == "rate_limit":
            return self._refuse(Refusal("requests", 0.05))
        if fault == "server_error":
            status = (500, 502, 503)[self.stats.faults[fault] % 3]
            return _error(status, "server_error", "A simulated outage. Try again.")
        if fault == "reset" and http.transport:
            http.transport.abort()
            return web.Response()
        if fault:
            events = events[: (len(events) - 2) // 2]
        if fault == "stream_error":
            events.append(event(_error_body("server_error", "A simulated failure during generation. Try again.")))

        headers = {"Content-Type": "text/event-stream", **self._limit_headers()}
        await self.think(request)
        response = web.StreamResponse(headers=headers)
        await response.prepare(http)
        if self.behaviour.token_latency:
            for one in events[:-1]:
                await response.write(one)
                await asyncio.sleep(self.behaviour.token_latency)
            events = events[-1:]
        if fault == "stall":
            await response.write(b"".join(events))
            await asyncio.Event().wait()
        await response.write_eof(b"".join(events))
        return response

    def _draw_fault(self, request: Request) -> str | None:
        """The same attempt at the same call meets the same fault, however calls interleave."""
        if not self._fault_chances:
            return None
        call = (request.trial, request.size)
        attempt = self._failed_attempts.pop(call, 0)
        draw = Random(f"{self.behaviour.seed} {call} {attempt}").random()
        for kind, chance in self._fault_chances:
            draw -= chance
            if draw < 0:
                self._failed_attempts[call] = attempt + 1
                self.stats.faults[kind] += 1
                return kind
        return None

    def _limit_headers(self) -> dict[str, str]:
        return self._limiter.headers() if self.behaviour.limit_headers else {}

    def _refuse(self, refusal: Refusal) -> web.Response:
        headers = self._limit_headers()
        if self.behaviour.limit_headers:
            headers["retry-after-ms"] = str(math.ceil(refusal.retry_after * 1000))
            headers["retry-after"] = str(math.ceil(refusal.retry_after))
        return _error(429, "rate_limit_exceeded", f"Rate limit reached for {refusal.unit}.", headers)


def _error_body(code: str, message: str) -> dict[str, dict[str, str]]:
    return {"error": {"message": message, "type": code, "code": code}}


def _error(status: int, code: str, message: str, headers: Mapping[str, str] | None = None) -> web.Response:
    return web.json_response(_error_body(code, message), status=status, headers=headers)
