"""The journal of model replies, from which unfinished trials are rebuilt."""

from collections.abc import Callable, Container, Iterable
from itertools import islice

import msgspec

from rollmill.store.folder import Folder
from rollmill.store.log import file_name, frames, read_files, segments
from rollmill_workers.messages import Reply

encode_replies = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[Reply]).decode
_FRAME_REPLIES = 1000


def reply_files(folder: Folder, before: int | None = None) -> list[str]:
    found = segments(folder, "replies")
    return [name for number, names in found.items() if before is None or number < before for name in names]


def read_replies(
    folder: Folder,
    names: Iterable[str],
    only: Container[str] | None = None,
    on_damage: Callable[[str], None] | None = None,
) -> dict[str, list[bytes]]:
    """Each trial's entries in order, up to any that were lost."""
    trials: dict[str, list[bytes]] = {}
    for payload in read_files(folder, names, on_damage):
        for reply in _decode(payload):
            if only is None or reply.trial_id in only:
                entries = trials.setdefault(reply.trial_id, [])
                if reply.position <= len(entries):
                    entries[reply.position :] = [reply.entry]
    return trials


def compact_replies(folder: Folder, number: int, unfinished: Container[str]) -> int:
    """Replace all earlier segments by segment `number`, with only the unfinished trials. Return its size.

    The new segment appears whole before any old one goes, so a crash at any point leaves the same replay.
    """
    names = reply_files(folder, before=number)
    replies = (reply for payload in read_files(folder, names) for reply in _decode(payload))
    kept = (reply for reply in replies if reply.trial_id in unfinished)
    data = frames(map(encode_replies, iter(lambda: list(islice(kept, _FRAME_REPLIES)), [])))
    if data:
        folder.publish(file_name("replies", number, 0), data)
    for name in names:
        folder.remove(name)
    return len(data)
