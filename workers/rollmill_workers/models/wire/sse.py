"""Server-sent event framing."""

from rollmill_workers.models.turn import CallError, Remedy

MAX_EVENT_BYTES = 64 << 20
_BOM = b"\xef\xbb\xbf"
_LINE_FEED, _RETURN = b"\n\r"
"""As numbers, which are several times quicker to look for than bytes."""


class Framer:
    """Turns blocks of bytes, split anywhere, into each event's data. Comments and other fields are dropped."""

    __slots__ = ("_after_cr", "_pending")

    def __init__(self) -> None:
        self._pending = bytearray()
        self._after_cr = False

    def feed(self, block: bytes) -> list[bytes]:
        if self._after_cr or _RETURN in block:
            ends_in_cr = block.endswith(b"\r")
            if self._after_cr:
                block = block.removeprefix(b"\n")
            block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            self._after_cr = ends_in_cr
        pending = self._pending
        if pending:
            # Only new bytes are searched, so that a long event costs linear time.
            searched = len(pending) - 1
            pending += block
            if pending.find(b"\n\n", searched) < 0 and len(pending) <= MAX_EVENT_BYTES:
                return []
            block = bytes(pending)
            pending.clear()
        if len(block) > MAX_EVENT_BYTES and max(map(len, block.split(b"\n\n"))) > MAX_EVENT_BYTES:
            raise too_large()
        whole, blank_line, rest = block.rpartition(b"\n\n")
        pending += rest
        if not blank_line:
            return []
        events = whole[6:].split(b"\n\ndata: ")
        if whole[:6] == b"data: " and _LINE_FEED not in b"".join(events) and all(events):
            return events  # Each was one line of data, as is usual.
        return list(filter(None, map(_data_of, whole.split(b"\n\n"))))

    def finish(self) -> list[bytes]:
        """The last event of a body that ends without a blank line."""
        data = _data_of(bytes(self._pending))
        if data.startswith(b"{") and not data.rstrip().endswith(b"}"):
            raise CallError("the stream was cut inside an event", Remedy.RETRY, billable=True)
        return [data] if data else []


def too_large() -> CallError:
    message = f"the server sent more than {MAX_EVENT_BYTES >> 20} MiB in one piece"
    return CallError(message, Remedy.FAIL_ATTEMPT, billable=True)


def _data_of(event: bytes) -> bytes:
    if _LINE_FEED not in event and event[:6] == b"data: ":
        return event[6:]
    lines = event.removeprefix(_BOM).split(b"\n")
    return b"\n".join([line[5:].removeprefix(b" ") for line in lines if line[:5] == b"data:"]).strip()
