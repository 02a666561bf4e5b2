"""Which trials are running their suite's or their agent's code, kept in a mapped file that outlives a crash.

When a worker dies or hangs, the coordinator reads the file to tell likely culprits from their neighbours.
"""

import mmap
from pathlib import Path

_SLOTS = 64
_ID = 32
_BLANK = b" " * _ID
_BEATS = _SLOTS * _ID

OVERFLOW = 0
"""The slot of whichever trial came last when no other was free. Code that hangs the event loop always came last."""


class CrashMarkers:
    def __init__(self, path: Path | None = None) -> None:
        blank = _BLANK * _SLOTS + bytes(8)
        if path:
            path.write_bytes(blank)
            with path.open("r+b") as file:
                self._memory = mmap.mmap(file.fileno(), 0)
        else:
            self._memory = mmap.mmap(-1, len(blank))
        self._beats = memoryview(self._memory)[_BEATS:].cast("Q")
        """Counts every change, which shows that a worker too busy to answer is not hung."""
        self._free = list(range(_ID, _BEATS, _ID))

    def enter(self, trial_id: str, *, own_slot: bool) -> int:
        try:
            slot = self._free.pop() if own_slot else OVERFLOW
        except IndexError:
            slot = OVERFLOW
        self._memory[slot : slot + _ID] = trial_id.encode()
        self._beats[0] += 1
        return slot

    def leave(self, slot: int) -> None:
        self._memory[slot : slot + _ID] = _BLANK
        self._beats[0] += 1
        if slot != OVERFLOW:
            self._free.append(slot)


def suspects(markers: bytes) -> set[str]:
    return {markers[slot : slot + _ID].decode() for slot in range(0, _BEATS, _ID)} - {_BLANK.decode()}
