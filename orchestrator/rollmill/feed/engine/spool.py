"""`feed/` in the run directory: the position, and finished groups that the trainer has not had yet.

A row goes to `trials/` only once its fate is known. Until then it is safe here.
"""

from collections.abc import Iterable

import msgspec

from rollmill.feed.engine.records import Finished, Position
from rollmill.store.folder import Folder, read_json
from rollmill_workers.frames import frames, payloads

_POSITION = "feed/position.json"
_GROUPS = "feed/groups-"

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Finished).decode


class Spool:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._files: dict[str, set[int]] = {}
        """The groups in each file."""
        self._saved: Position | None = None

    def read(self) -> tuple[Position | None, list[Finished]]:
        """A damaged group is passed over: its position is still pending, so it is run again."""
        groups = []
        for name in self._folder.names("feed"):
            if name.startswith(_GROUPS):
                found = [_decode(payload) for payload in payloads(self._folder.read(name))]
                self._files[name] = {group.id for group in found}
                groups += found
        return self.position(), groups

    def position(self) -> Position | None:
        return read_json(self._folder, _POSITION, Position, ". Remove it to begin the tasks' order again.")

    def encode_new(self, undelivered: Iterable[Finished]) -> dict[int, bytes]:
        stored = set().union(*self._files.values())
        return {group.id: frames([_encode(group)]) for group in undelivered if group.id not in stored}

    def save(self, position: Position, undelivered: set[int], new: dict[int, bytes]) -> None:
        """Call this once the rows of all other groups are durable."""
        if new:
            name = f"{_GROUPS}{min(new):012}"
            self._folder.publish(name, b"".join(new.values()))
            self._files[name] = set(new)
        if position != self._saved:
            self._folder.publish(_POSITION, msgspec.json.encode(position))
            self._saved = position
        for name in [name for name, ids in self._files.items() if ids.isdisjoint(undelivered)]:
            self._folder.remove(name)
            del self._files[name]
