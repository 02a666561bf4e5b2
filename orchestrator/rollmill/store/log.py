"""Append-only logs of checksummed frames, in numbered segments under `journal/`."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Literal

from rollmill.store.folder import Folder
from rollmill_workers.frames import frames, payloads

Kind = Literal["results", "replies"]

_FILE_BYTES = 8 << 20
"""Files are read whole, so a segment is spread over several."""


def file_name(kind: Kind, number: int, part: int) -> str:
    return f"journal/{kind}-{number:08}-{part:06}"


def segments(folder: Folder, kind: Kind) -> dict[int, list[str]]:
    """Each segment's files, oldest first. In object storage a segment has one file for each append."""
    found: dict[int, list[str]] = {}
    for name in folder.names("journal"):
        if match := re.fullmatch(rf"journal/{kind}-(\d+)-\d+", name):
            found.setdefault(int(match[1]), []).append(name)
    return found


def read_files(
    folder: Folder, names: Iterable[str], on_damage: Callable[[str], None] | None = None
) -> Iterator[memoryview]:
    for name in names:

        def report(size: int, name: str = name) -> None:
            if on_damage:
                on_damage(f"{name} has {size} torn or damaged bytes; what they held is done again, the rest is kept")

        yield from payloads(folder.read(name), report)


class Segment:
    """The segment that is being written."""

    def __init__(self, folder: Folder, kind: Kind, number: int) -> None:
        self._folder, self._kind = folder, kind
        self.number = number
        self.files: dict[str, int] = {}
        """The size of each."""
        self._open = ""

    def append(self, payloads: Iterable[bytes]) -> None:
        data = frames(payloads)
        if not (self._open and self._folder.appendable and self.files[self._open] < _FILE_BYTES):
            self._open = self._add_file(0)
        self._folder.append(self._open, data)
        self.files[self._open] += len(data)

    def adopt(self, staged: Mapping[str, int]) -> None:
        """Take in files of frames, given with their sizes."""
        files, root = self._folder.arrow("")
        for file, size in zip(files.get_file_info([f"{root}/{name}" for name in staged]), staged.values(), strict=True):
            if file.size != size:  # raised while the trials' replies are still there
                raise OSError(f"a worker's rows in {file.path} are missing or damaged")
        self._folder.move({name: self._add_file(size) for name, size in staged.items()})
        self._open = ""  # the viewer watches only a segment's last file

    def _add_file(self, size: int) -> str:
        self.files[name := file_name(self._kind, self.number, len(self.files))] = size
        return name
