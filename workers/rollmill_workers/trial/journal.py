"""A trial's model replies: recorded as they arrive, and played back in place of calls after an interruption."""

from collections.abc import Sequence
from zlib import crc32

import msgspec

from rollmill_envs.protocol import Message
from rollmill_workers.messages import Reply
from rollmill_workers.models.turn import Turn


class Entry(msgspec.Struct, array_like=True, gc=False):
    role: str
    seen: int
    """A checksum of what the model was shown, which a replay must reproduce."""
    turn: Turn
    restarts: int = 0


class Diverged(BaseException):
    """A replay did not reproduce an observation. Not an Exception, so that no environment swallows it."""


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Entry).decode


def checksum(message: Message, seen: int = 0) -> int:
    return crc32(str(message.get("content")).encode(errors="replace"), seen)


class Journal:
    __slots__ = ("_outbox", "_replay", "_trial_id", "position", "replayed_s", "restarts")

    def __init__(self, trial_id: str, replay: Sequence[bytes], outbox: dict[str, list[Reply]]) -> None:
        self._trial_id, self._replay, self._outbox = trial_id, replay, outbox
        self.position = 0
        self.replayed_s = 0.0
        """How long the replayed calls took when they were made."""
        self.restarts: int = _decode(replay[0]).restarts if replay else 0

    @property
    def replaying(self) -> bool:
        return self.position < len(self._replay)

    def restart(self) -> None:
        self._replay, self.position, self.replayed_s = (), 0, 0.0
        self.restarts += 1

    def forget_helper_reply(self) -> bool:
        """If the last reply was a user's or a judge's, replayed, rewind without it: it may be why the trial fails."""
        if not 0 < self.position <= len(self._replay) or _decode(self._replay[self.position - 1]).role == "agent":
            return False
        self._replay, self.position, self.replayed_s = self._replay[: self.position - 1], 0, 0.0
        return True

    def replay(self, role: str, seen: int) -> Turn:
        entry = _decode(self._replay[self.position])
        if (entry.role, entry.seen) != (role, seen):
            raise Diverged
        self.position += 1
        self.replayed_s += entry.turn.latency_s + entry.turn.queued_s
        return entry.turn

    def record(self, role: str, seen: int, turn: Turn) -> None:
        reply = Reply(self._trial_id, self.position, _encode(Entry(role, seen, turn, self.restarts)))
        self._outbox.setdefault(self._trial_id, []).append(reply)
        self.position += 1

    def retract(self) -> None:
        """Take back the reply that was just recorded."""
        self._outbox.get(self._trial_id, [])[-1:] = []


class NoJournal(Journal):
    """For a feed, whose interrupted trials begin again: replaying them would only bring back an old policy's turns."""

    __slots__ = ()

    def record(self, role: str, seen: int, turn: Turn) -> None:
        self.position += 1
