"""Keyword search, for tools that look things up in a fixed set of texts."""

import re
from collections.abc import Iterable

_WORD = re.compile(r"[^\W_]+")


def _words(text: str) -> list[str]:
    """Lower-case words in the singular, so that `invoice` finds `list_invoices` and `policy` finds `Policies`."""
    return [
        word[:-3] + "y" if word.endswith("ies") else word.removesuffix("s") for word in _WORD.findall(text.casefold())
    ]


class SearchIndex:
    """BM25 over at least one text. Build it once and share it: searching changes nothing."""

    def __init__(self, texts: Iterable[str]) -> None:
        import bm25s

        self._ranker = bm25s.BM25()
        self._ranker.index([_words(text) for text in texts], show_progress=False)

    def top(self, query: str, k: int) -> list[int]:
        """Positions of up to `k` texts that share a word with the query: best first, ties in their own order."""
        words = _words(query)
        if not words:
            return []
        scores = self._ranker.get_scores(words)
        return [int(position) for position in (-scores).argsort(kind="stable")[:k] if scores[position] > 0]
