"""A trial's own words on a page: marked where a search's phrase is, and cut where they are very long.

A phrase may run from one element into the next, so this works on the finished page.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from html import unescape

from markupsafe import Markup, escape

from rollmill.reducer.layout import grouped
from rollmill.terminal import plain
from rollmill.viewer.evidence.phrases import Phrase

_LONGEST_TEXT = 50_000
_AROUND = 200
_SHOWN = re.compile(r'<span data-of="(\d+)">([^<]*)</span>')
"""Whatever else is on a page is escaped, so cannot look like this."""

_Span = tuple[int, int]


def shown(text: str, column: int = 0) -> Markup:
    """`column` tells apart the trials that stand side by side."""
    return Markup('<span data-of="{}">{}</span>').format(column, plain(text)) if text else Markup()


def finished(page: str, search: str) -> str:
    pattern, done = search and Phrase(search).pattern, {}
    for column, pieces in grouped(_SHOWN.finditer(page), lambda piece: piece[1]).items():
        texts, start = [unescape(piece[2]) for piece in pieces], 0
        spans = [match.span() for match in pattern.finditer("\n".join(texts))] if pattern else []
        for piece, text in zip(pieces, texts, strict=True):
            done[piece.start()] = f'<span data-of="{column}">{_marked(text, list(_within(spans, start, len(text))))}'
            start += len(text) + 1
    return _SHOWN.sub(lambda piece: f"{done[piece.start()]}</span>", page)


def _within(spans: Sequence[_Span], start: int, length: int) -> Iterator[_Span]:
    at = bisect_right(spans, start, key=lambda span: span[1])
    while at < len(spans) and spans[at][0] < start + length:
        yield max(0, spans[at][0] - start), min(length, spans[at][1] - start)
        at += 1


def _marked(text: str, spans: Sequence[_Span]) -> Markup:
    end, at, parts = max(_LONGEST_TEXT, spans[0][1] + _AROUND if spans else 0), 0, []
    for low, high in (span for span in spans if span[1] <= end):
        parts += [escape(text[at:low]), Markup("<mark>{}</mark>").format(text[low:high])]
        at = high
    parts.append(escape(text[at:end]))
    if len(text) > end:
        rest = f"{len(text) - end:,}"
        parts.append(Markup('<i class="label">\n… and {} more characters, in the trial\'s JSON</i>').format(rest))
    return Markup().join(parts)
