"""The journal of unfinished trials' records, model replies among them, from which those trials are rebuilt."""

from collections.abc import Callable, Iterable, Iterator, Set
from itertools import chain, islice

import msgspec

from rollmill.store.folder import Folder
from rollmill.store.images import ImageWriter
from rollmill.store.log import file_name, read_files, segments
from rollmill_workers.frames import Packed, as_packed, frames
from rollmill_workers.messages import JournalEntry
from rollmill_workers.trial.journal import read_recent, split_images

encode_replies = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[JournalEntry]).decode
RECENT_FOLDER = "journal/recent"
_FRAME_REPLIES = 1000


def reply_files(folder: Folder, before: int | None = None) -> list[str]:
    found = segments(folder, "replies")
    return [name for number, names in found.items() if before is None or number < before for name in names]


def read_replies(
    folder: Folder,
    names: Iterable[str],
    only: Set[str] | None = None,
    on_damage: Callable[[str], None] | None = None,
) -> dict[str, list[bytes]]:
    """Each trial's entries in order, up to any that were lost."""
    return _records(_entries(read_files(folder, names, on_damage), only))


def _entries(payloads: Iterable[memoryview], only: Set[str] | None = None) -> Iterator[JournalEntry]:
    for payload in payloads:
        frame = as_packed(payload)
        if only is None or frame is None or not only.isdisjoint(frame.trial_ids):
            entries = _decode(frame.unpacked() if frame else payload)
            yield from entries if only is None else (entry for entry in entries if entry.trial_id in only)


def journaled_records(folder: Folder) -> dict[str, list[bytes]]:
    """The same for a run that is only being read."""
    entries = _entries(read_files(folder, reply_files(folder)))
    recent, _ = split_images(read_recent(map(folder.read, folder.names(RECENT_FOLDER))))
    return _records(chain(entries, recent))


def adopt_recent(folder: Folder) -> None:
    """Move into the journal what a worker in the run's own process had written ahead when that died."""
    names = folder.names(RECENT_FOLDER)
    entries, images = split_images(read_recent(map(folder.read, names)))
    ImageWriter(folder).add(images)
    if entries:
        number = max(segments(folder, "replies"), default=0) + 1
        folder.publish(file_name("replies", number, 0), frames([encode_replies(entries)]))
    for name in names:
        folder.remove(name)


def _records(entries: Iterable[JournalEntry]) -> dict[str, list[bytes]]:
    records: dict[str, list[bytes]] = {}
    for entry in entries:
        events = records.setdefault(entry.trial_id, [])
        # An entry may come twice, from a worker's report and from its file.
        if entry.position <= len(events) and events[entry.position : entry.position + 1] != [entry.entry]:
            events[entry.position :] = [entry.entry]
    return records


def compact_replies(folder: Folder, number: int, unfinished: Set[str]) -> int:
    """Replace all earlier segments by segment `number`, with only the unfinished trials. Return its size.

    The new segment appears whole before any old one goes, so a crash at any point leaves the same replay.
    """
    names = reply_files(folder, before=number)
    kept = _entries(read_files(folder, names if unfinished else ()), unfinished)
    data = frames(_packed_again(some).payload() for some in iter(lambda: list(islice(kept, _FRAME_REPLIES)), []))
    if data:
        folder.publish(file_name("replies", number, 0), data)
    for name in names:
        folder.remove(name)
    return len(data)


def _packed_again(entries: list[JournalEntry]) -> Packed:
    return Packed.of(list({entry.trial_id for entry in entries}), encode_replies(entries), compress=True)
