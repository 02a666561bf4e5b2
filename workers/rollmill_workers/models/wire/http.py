"""One POST and its reply, under an endpoint's timeouts."""

import errno
import ssl
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Protocol, TypeVar

from aiohttp import ClientError, ClientHttpProxyError, ClientSSLError
from aiohttp.http import HttpProcessingError
from yarl import URL

from rollmill_workers.models.failures import classify_response
from rollmill_workers.models.turn import CallError, Remedy
from rollmill_workers.models.wire.codec import as_bytes
from rollmill_workers.models.wire.connections import Connections, Link
from rollmill_workers.models.wire.reader import NOT_HTTP, Reader
from rollmill_workers.models.wire.route import Route
from rollmill_workers.models.wire.sse import MAX_EVENT_BYTES, Framer, too_large
from rollmill_workers.settings import Timeouts

OnHeaders = Callable[[Mapping[str, str]], None]

_OUR_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS)
_STALE_WITHIN_S = 1.0
"""A reused connection that breaks this soon, before any reply, had been closed by the server as we wrote to it."""
_LINGER_S = 0.2
"""How long the end of the body may trail the last event before the connection is given up."""
_MAX_ERROR_BYTES = 1 << 20
_MAX_REDIRECTS = 3


class Receiver(Protocol):
    """Takes a successful response."""

    @property
    def whole(self) -> bool:
        """Nothing of value is still to come."""

    done: bool
    """The last event has come."""

    def feed(self, events: list[bytes]) -> bool:
        """Take events' data; return whether any was more than a keep-alive."""

    def feed_document(self, body: bytes) -> None:
        """Take a reply that was not streamed."""


Received = TypeVar("Received", bound=Receiver)


class Document:
    """A receiver that keeps the body of a reply that is not streamed."""

    whole = done = False
    body = b""

    def feed(self, events: list[bytes]) -> bool:
        return False

    def feed_document(self, body: bytes) -> None:
        self.body = body


class Http:
    def __init__(self, connections: Connections, timeouts: Timeouts, headers: Mapping[str, str]) -> None:
        self._connections = connections
        self._clock = connections.watchdog
        self._headers = headers
        self._routes: dict[URL, Route] = {}
        self._connect_s, self._idle_s, self._attempt_s = timeouts.connect, timeouts.idle, timeouts.attempt
        self._first_event_s = timeouts.first_event_s

    def route(self, url: URL) -> Route:
        if url not in self._routes:
            self._routes[url] = Route(url, self._headers)
        return self._routes[url]

    async def post(
        self,
        route: Route,
        pieces: Sequence[bytes | str],
        new_receiver: Callable[[], Received],
        on_headers: OnHeaders | None = None,
        *,
        extra_header: bytes = b"",
        streamed: bool = True,
    ) -> tuple[Received, float]:
        """Send the pieces as one body. Return the reply's receiver, and the seconds waited for a connection."""
        first_event_s = min(self._first_event_s, self._attempt_s) if streamed else self._attempt_s
        link = await self._connections.take(route.origin)
        earlier = link.reader
        try:
            for _ in range(_MAX_REDIRECTS + 1):
                response, sent_at = await self._request(link, route, extra_header, pieces, first_event_s)
                if on_headers is not None:
                    on_headers(response.headers)
                if response.status < 300:
                    receiver = new_receiver()  # not before, since very many calls may be waiting
                    await self._receive(link, response, receiver, sent_at + self._attempt_s)
                    return receiver, link.waited_s
                if response.status >= 400:
                    try:
                        raise _refusal(response, await self._error_body(link, response))
                    finally:
                        if response is not earlier:  # A new connection may be refused unasked, and then answered too.
                            link.hang_up()
                route = self._redirected(route, response)
                link.hang_up()
            raise CallError("too many redirects; check base_url", Remedy.STOP_RUN)
        finally:
            self._connections.give_back(link)

    async def _request(
        self, link: Link, route: Route, extra_header: bytes, pieces: Sequence[bytes | str], first_event_s: float
    ) -> tuple[Reader, float]:
        reused = link.reader if link.reader and link.reader.reusable else None
        if reused:
            reused.expect()
        while True:
            response = reused or await self._dial(link, route)
            sent_at = self._clock.now
            link.deadline = sent_at + first_event_s
            try:
                link.write(_message(route, extra_header, pieces))
                while not response.status:
                    await link.more()
                return response, sent_at
            except TimeoutError:
                raise CallError(f"no reply within {first_event_s:g} s", Remedy.RETRY, billable=True) from None
            except OSError as error:
                soon = self._clock.now - sent_at <= _STALE_WITHIN_S
                if not (reused and soon and isinstance(error, ConnectionError)):
                    message = f"the connection broke before a reply: {_describe(error)}"
                    raise CallError(message, Remedy.RETRY, billable=not soon) from None
            reused = None

    async def _dial(self, link: Link, route: Route) -> Reader:
        try:
            return await link.dial(route, self._connect_s)
        except TimeoutError:
            raise CallError(f"cannot connect within {self._connect_s:g} s", Remedy.RETRY, unreachable=True) from None
        except ClientHttpProxyError as error:
            remedy = Remedy.STOP_RUN if error.status in (401, 403, 407) else Remedy.RETRY
            raise CallError(f"the proxy answered HTTP {error.status}", remedy, unreachable=True) from None
        except (ClientError, HttpProcessingError, OSError) as error:
            message = f"cannot connect: {_describe(error)}"
            if isinstance(error, ClientSSLError) and not isinstance(error.__cause__, ssl.SSLEOFError):
                message += "; check that the server speaks HTTPS, and name a private authority in SSL_CERT_FILE"
                raise CallError(message, Remedy.STOP_RUN, unreachable=True) from None
            ours = isinstance(error, OSError) and error.errno in _OUR_SHORTAGES
            raise CallError(message, Remedy.RETRY, unreachable=not ours) from None

    async def _receive(self, link: Link, response: Reader, receiver: Receiver, ends_at: float) -> None:
        clock, idle_s, framer = self._clock, self._idle_s, Framer()
        document = None if "event-stream" in response.headers.get("content-type", "") else bytearray()
        begun = False
        try:
            while True:
                block = response.take()
                if document is not None:
                    # The label may be wrong, so the first bytes decide whether this is a stream after all.
                    document += block
                    if len(document) > MAX_EVENT_BYTES:
                        raise too_large()
                    if bytes(document[:1024]).lstrip()[:1] not in (b"", b"{", b"[", b"<"):
                        block, document = bytes(document), None
                if block and document is None and receiver.feed(framer.feed(block)):
                    if receiver.done:
                        if receiver.whole and not response.ended:
                            await self._linger(link, response)
                        return
                    begun = True
                    link.deadline = min(clock.now + idle_s, ends_at)
                del block
                if response.ended:
                    break
                await link.more()
        except TimeoutError:
            if clock.now >= ends_at:
                message = f"the reply took more than {self._attempt_s:g} s (timeouts.attempt)"
            elif begun:
                message = f"the stream stalled for {idle_s:g} s (timeouts.idle)"
            else:
                message = f"no event within {self._first_event_s:g} s (timeouts.first_event)"
        except OSError as error:
            message = f"the stream was cut: {_describe(error)}"
        else:
            if document is None:
                receiver.feed(framer.finish())
            else:
                receiver.feed_document(bytes(document))
            return
        if not receiver.whole:
            raise CallError(message, Remedy.RETRY, billable=True)

    async def _linger(self, link: Link, response: Reader) -> None:
        link.deadline = self._clock.now + _LINGER_S
        with suppress(OSError, CallError):
            while not response.ended:
                await link.more()
                response.take()

    async def _error_body(self, link: Link, response: Reader) -> bytes:
        """As much as arrives: the status alone says enough when the body breaks off."""
        link.deadline = min(link.deadline, self._clock.now + self._connect_s)
        body = bytearray()
        with suppress(OSError, CallError):
            body += response.take()
            while len(body) < _MAX_ERROR_BYTES and not response.ended:
                await link.more()
                body += response.take()
        return bytes(body)

    def _redirected(self, route: Route, response: Reader) -> Route:
        location = response.headers.get("location", "")
        with suppress(ValueError):
            target = route.url.join(URL(location))
            if response.status in (307, 308) and str(target.origin()) == route.origin:
                return Route(target, self._headers)
        raise CallError(
            f"HTTP {response.status} redirects to {location.partition('?')[0]}; if you trust it, make it the base_url",
            Remedy.STOP_RUN,
        )


def _message(route: Route, extra_header: bytes, pieces: Sequence[bytes | str]) -> list[bytes]:
    """Made only once there is a connection to write it to, and not kept while the reply is awaited."""
    body = as_bytes(pieces)
    return [b"%b%d\r\n%b\r\n" % (route.head, sum(map(len, body)), extra_header), *body]


def _refusal(response: Reader, body: bytes) -> CallError:
    error = classify_response(response.status, response.headers, body)
    error.status = response.status
    return error


def _describe(error: Exception) -> str:
    if isinstance(error, HttpProcessingError):
        return NOT_HTTP
    return str(error) or type(error).__name__
