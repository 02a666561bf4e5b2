"""Reads a connection's HTTP responses, and wakes the caller as seldom as it can."""

import asyncio
import zlib

from aiohttp.compression_utils import ZLibDecompressor
from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

from rollmill_workers.models.turn import CallError, Remedy
from rollmill_workers.models.wire.sse import MAX_EVENT_BYTES, too_large

_GATHER_S = 0.1
"""A model's events come one at a time, and are far cheaper to read several at once. A body's end never waits."""
_GATHERED_BYTES = 1 << 20
"""More is read at once. It is also the most that may come with no body in it."""
_INFLATED_BYTES = 2048
"""At a time. Each event may be a gzip member of its own, and aiohttp refuses more than 1,024 at once."""
NOT_HTTP = "what came is not HTTP"
"""It quotes nothing, since a slice of the bytes may be half of a key."""


class Reader(asyncio.Protocol):
    """Holds one response at a time. The `on_` members are the parser's callbacks."""

    __slots__ = (
        "_blocks", "_fields", "_inflater", "_keep_alive", "_loop", "_lost", "_parser", "_timer", "_unread",
        "_waiter", "ended", "error", "headers", "on_body", "on_header", "status", "transport",
    )  # fmt: skip

    def __init__(self, transport: asyncio.Transport) -> None:
        self.transport, self._loop = transport, asyncio.get_running_loop()
        self._blocks: list[bytes] = []
        self._fields: dict[bytes, bytes] = {}
        self.on_body, self.on_header = self._blocks.append, self._fields.setdefault  # no Python runs for an event
        self._parser = HttpResponseParser(self)
        # Sloppy but harmless in a response, and accepted by other clients.
        self._parser.set_dangerous_leniencies(
            lenient_headers=True, lenient_optional_cr_before_lf=True, lenient_spaces_after_chunk_size=True
        )
        self._waiter: asyncio.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._inflater: ZLibDecompressor | None = None
        self._unread = 0
        self._keep_alive = self._lost = self.ended = False
        self.status = 0
        """Until the headers are complete."""
        self.headers: dict[str, str] = {}
        """Names are in lower case."""
        self.error: OSError | None = None
        """Why no more will come. What came before can still be taken."""
        transport.set_protocol(self)

    @property
    def reusable(self) -> bool:
        return self.ended and self._keep_alive and not self.transport.is_closing()

    def expect(self) -> None:
        """Make ready for the next response."""
        self._blocks.clear()
        self.status, self.ended, self._unread = 0, False, 0

    def wait(self) -> asyncio.Future[None]:
        """It is done when the response ends or breaks, or some of it has gathered."""
        self._waiter = self._loop.create_future()
        return self._waiter

    def wake(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def take(self) -> bytes:
        """What has come of the body since the last time."""
        if not (block := b"".join(self._blocks)):
            return block
        self._blocks.clear()
        self._unread = 0
        return self._decompressed(block) if "content-encoding" in self.headers else block

    def hang_up(self) -> None:
        """A polite close would keep the descriptor until a server that may never read has taken our bytes."""
        if not self._lost:
            self.transport.abort()

    def data_received(self, data: bytes) -> None:
        self._unread += len(data)
        try:
            self._parser.feed_data(data)
        except (HttpParserError, HttpParserUpgrade):
            self._break()
            return
        if self._unread > _GATHERED_BYTES and not (self._blocks or self.ended):
            self._break()
        elif self.ended or self._unread > _GATHERED_BYTES:
            self.wake()
        elif not self._timer:
            self._timer = self._loop.call_later(_GATHER_S, self.wake)

    def connection_lost(self, error: Exception | None) -> None:
        self._lost = True
        del self._parser  # they refer to each other
        if self.status and not self.error and not self._has_framing():
            self.ended = True
        self.error = self.error or ConnectionError(str(error or "") or "the server hung up")
        self.wake()

    def on_message_begin(self) -> None:
        if self.ended:
            raise OSError(NOT_HTTP)  # nothing was asked, so it must not pass for the next call's reply
        self._fields.clear()

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status, fields = status, self._fields.items()
            self.headers = {name.decode("latin-1").lower(): value.decode("latin-1").strip() for name, value in fields}
            self._fields.clear()
            self._inflater = None

    def on_message_complete(self) -> None:
        self.ended, self._keep_alive = self.status > 0, self._parser.should_keep_alive()

    def _has_framing(self) -> bool:
        return "content-length" in self.headers or "chunked" in self.headers.get("transfer-encoding", "").lower()

    def _decompressed(self, block: bytes) -> bytes:
        """No compression is asked for, but some gateways compress all the same."""
        encoding = self.headers["content-encoding"].lower()
        if encoding in ("br", "zstd"):
            message = f"the reply is compressed with {encoding}; remove Accept-Encoding from the endpoint's headers"
            raise CallError(f"{message}, or have its gateway compress nothing", Remedy.STOP_RUN, billable=True)
        if encoding not in ("gzip", "deflate"):
            return block
        is_raw = encoding == "deflate" and block[0] & 0xF != zlib.DEFLATED
        self._inflater = self._inflater or ZLibDecompressor(encoding, is_raw)
        plain = bytearray()
        try:
            for at in range(0, len(block), _INFLATED_BYTES):
                plain += self._inflater.decompress_sync(block[at : at + _INFLATED_BYTES], MAX_EVENT_BYTES - len(plain))
                if len(plain) >= MAX_EVENT_BYTES:
                    raise too_large()
        except (zlib.error, ValueError):
            self._break()
            raise OSError(NOT_HTTP) from None
        return bytes(plain)

    def _break(self) -> None:
        self.error = self.error or OSError(NOT_HTTP)
        self.hang_up()
        self.wake()
