"""A run's `images/`: one file for each picture, whichever trials show it."""

import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from rollmill.store.folder import Folder
from rollmill_envs.content import from_base64
from rollmill_envs.errors import ImageError
from rollmill_envs.images import NAME
from rollmill_workers.messages import JournalEntry

_SPELLED_OUT = re.compile(rb'("image_url": ?{"url": ?")data:image/\w+;base64,([A-Za-z0-9+/=]+)"')
_WRITERS = 8
"""Each file costs a sync or a request, and results wait behind them."""


class ImageWriter:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._stored: set[str] | None = None

    def add(self, images: Iterable[JournalEntry]) -> None:
        by_name = {image.trial_id: image.entry for image in images}
        self._write(by_name, by_name.__getitem__)

    def copy_from(self, source: Folder) -> None:
        self._write((name for name in source.names("images") if re.fullmatch(NAME, name)), source.read)

    def take_from(self, messages: bytes) -> bytes:
        """Store the images that another tool's messages spell out, and name them there. A bad one stays as it is."""

        def named(found: re.Match[bytes]) -> bytes:
            try:
                image = from_base64(found[2].decode())
            except ImageError:
                return found[0]
            self._write([image.name], lambda _: image.data)
            return b'%b%b"' % (found[1], image.name.encode())

        return _SPELLED_OUT.sub(named, messages)

    def _write(self, names: Iterable[str], read: Callable[[str], bytes]) -> None:
        """Make durable those that the run does not have yet."""
        if not (wanted := set(names)):
            return
        if self._stored is None:
            self._stored = set(self._folder.names("images"))
        wanted -= self._stored
        with ThreadPoolExecutor(_WRITERS) as writers:
            list(writers.map(lambda name: self._folder.publish(name, read(name)), wanted))
        self._stored |= wanted
