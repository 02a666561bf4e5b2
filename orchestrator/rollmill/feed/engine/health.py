"""When a stream stops being worth training on, and how to say why. No I/O."""

from collections import Counter, deque
from collections.abc import Iterable

from rollmill.feed.errors import FeedError, NoSignalError

_PATIENCE = (100, 1000)
"""The default is two epochs, within these bounds."""
_BROKEN_GROUPS = 16
_RECENT_GROUPS = 200
_FEW_LOST, _SHARE_LOST = 3, 0.1
"""Errors that follow from what the policy did choose which groups are left. Past both, rewards would mislead."""


class Health:
    """Each error is given once. Asking again starts afresh, so a trainer can first change what was wrong."""

    def __init__(self, patience: int | None, tasks: int) -> None:
        self._patience = patience or min(max(2 * tasks, _PATIENCE[0]), _PATIENCE[1])
        self._dropped: Counter[str] = Counter()
        """By reason, the groups dropped since the last that had a signal."""
        self._lost: deque[bool] = deque(maxlen=_RECENT_GROUPS)
        self._since_restart, self._excused_before = _RECENT_GROUPS, 0
        self.last_error = ""
        self.failure: FeedError | None = None
        """Of the trainer's own sampler or `score`."""

    def note(self, dropped: str | None, *, lost: bool) -> None:
        """A group has finished. `lost` is for one that the policy's own doing may have cost, or had drawn again."""
        self._lost.append(lost)
        if dropped is None:
            self._dropped.clear()
        else:
            self._dropped[dropped] += dropped != "rewound"

    def forget_errors(self) -> None:
        """They were those of a name or a server that is no longer the policy's."""
        del self._dropped["error"]

    def blames_restart(self, group_id: int, next_id: int, *, restarted: bool) -> bool:
        """Restarts are excused for one interruption, as a lost worker. If they go on, episodes may be causing them."""
        self._since_restart += 1
        if not restarted:
            return False
        if self._since_restart > _RECENT_GROUPS:
            self._excused_before = next_id
        self._since_restart = 0
        return group_id >= self._excused_before

    @property
    def unsound(self) -> bool:
        lost = self._lost.count(True)
        return self.failure is not None or (lost >= _FEW_LOST and lost > _SHARE_LOST * len(self._lost))

    def unsound_error(self) -> FeedError:
        if failure := self.failure:
            self.failure = None
            return failure
        lost, recent = sum(self._lost), len(self._lost)
        self._lost.clear()
        return FeedError(
            f"{lost} of the last {recent} groups were lost or restarted after errors that may follow from what the "
            f"policy did, so the feed is no fair sample. The last error: {self.last_error}"
        )

    @property
    def hopeless(self) -> bool:
        total, broken = self._dropped.total(), self._dropped["error"] + self._dropped["untrainable"]
        return total >= self._patience or broken == total >= _BROKEN_GROUPS

    def give_up(self, turn_problems: Iterable[str]) -> Exception:
        """Why it is `hopeless`."""
        counts = ", ".join(f"{count:,} {reason}" for reason, count in self._dropped.most_common() if count)
        summary = f"{self._dropped.total():,} groups in a row gave no signal ({counts})."
        reason = self._dropped.most_common(1)[0][0]
        self._dropped.clear()
        if reason == "error":
            return FeedError(f"{summary} The last error: {self.last_error}")
        if reason == "untrainable":
            problems = "; ".join(turn_problems) or "every prompt overflowed the context"
            return FeedError(f"{summary} No turn could be trained on: {problems}.")
        advice = "The policy has mastered these tasks: add harder ones"
        if reason != "all_pass":
            advice = "Add easier tasks, give partial credit, or raise group_size"
        return NoSignalError(f"{summary} {advice}; or raise `patience`, or pass drop_flat=False.")
