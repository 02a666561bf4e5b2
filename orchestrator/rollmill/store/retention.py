"""When the journal's oldest replies can go. A state machine without I/O.

Replies are kept in the order in which they came. By the time that a segment is dropped, nearly all of the trials that
began in it have rows, so only the replies of a few are copied.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice

SEGMENT_BYTES = 16 << 20
SPARE_FILES = 256
_FILE_BYTES = 256 << 10
"""In object storage each append is a file. Once they average less than this, all are merged."""
_LIVE_SHARE = 1 / 8
_MOST_LIVE = 5000
"""Segments can go when no more of the trials that began in them still run. Their replies are copied in memory."""


@dataclass(eq=False)
class Span:
    """A segment of replies, or what was kept of all before it."""

    number: int
    began: int = 0
    """The trials whose replies begin here."""
    scored: int = 0
    failed: int = 0
    size: int = 0
    files: int = 0


class Retention:
    def __init__(self, last: int, unfinished: Mapping[str, list[bytes]]) -> None:
        """`last` is the newest segment that an earlier process left, with these trials' replies."""
        size = sum(sum(map(len, entries)) for entries in unfinished.values())
        # Some may never go on, as when the sweep has lost an arm, so like failed ones they are not waited for.
        self._spans = [Span(last, len(unfinished), failed=len(unfinished), size=size), Span(last + 2)]
        """What was kept comes first, and the open segment last. Between two numbers is room for a compaction's."""
        self._span_of = dict.fromkeys(unfinished, self._spans[0])
        """For each trial that has replies and no row, in the order of the spans."""

    @property
    def number(self) -> int:
        """Of the segment that new replies go to."""
        return self._spans[-1].number

    def journaled(self, trial_ids: Iterable[str], size: int, *, new_file: bool) -> None:
        span, span_of = self._spans[-1], self._span_of
        span.size += size
        span.files += new_file
        for trial_id in trial_ids:
            if trial_id not in span_of:
                span_of[trial_id] = span
                span.began += 1

    def scored(self, trial_ids: Iterable[str]) -> None:
        for trial_id in trial_ids:
            if span := self._span_of.pop(trial_id, None):
                span.scored += 1

    def failed(self, trial_ids: Iterable[str]) -> None:
        """Their replies stay for a resume, so there is no use in waiting for them."""
        for trial_id in trial_ids:
            if span := self._span_of.get(trial_id):
                span.failed += 1

    def unfinished_of(self, trial_ids: Iterable[str]) -> set[str]:
        return set(filter(self._span_of.__contains__, trial_ids))

    def advance(self, *, final: bool) -> tuple[Span, set[str]] | None:
        """Close the open segment if it is due. Return a segment to replace all before it, with the trials to keep."""
        spans = self._spans
        size = sum(span.size for span in spans)
        scattered = sum(span.files for span in spans) > SPARE_FILES + size / _FILE_BYTES
        if not (final or scattered or spans[-1].size > SEGMENT_BYTES):
            return None
        count = len(spans) if scattered or (final and size <= SEGMENT_BYTES) else self._droppable(final)
        spans.append(Span(self.number + 2))
        if not count:
            return None
        unfinished = set(islice(self._span_of, sum(span.began - span.scored for span in spans[:count])))
        failed = min(len(unfinished), sum(span.failed for span in spans[:count]))
        kept = Span(spans[count - 1].number + 1, len(unfinished), failed=failed)
        spans[:count] = [kept]
        self._span_of.update(dict.fromkeys(unfinished, kept))
        return kept, unfinished

    def _droppable(self, final: bool) -> int:
        """How many of the oldest spans."""
        began = live = size = count = 0
        for place, span in enumerate(self._spans):
            began, size = began + span.began, size + span.size
            live += max(0, span.began - span.scored - span.failed)
            # Waiting for a multiple of what was kept makes the total copying linear.
            if place and live <= min(began * _LIVE_SHARE, _MOST_LIVE) and (final or size >= 4 * self._spans[0].size):
                count = place + 1
        return count
