"""Okapi BM25 with the scores of `rank_bm25`, which upstream uses. That package reads every document for each word."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_K1, _B = 1.5, 0.75
_FLOOR = 0.25
"""Of the mean weight, for a word that is in most documents."""


class BM25Okapi:
    def __init__(self, corpus: Sequence[Sequence[str]]) -> None:
        self._counts: dict[str, dict[int, int]] = defaultdict(dict)
        for position, words in enumerate(corpus):
            for word, count in Counter(words).items():
                self._counts[word][position] = count
        lengths = np.array([len(words) for words in corpus])
        self._norms = _K1 * (1 - _B + _B * lengths / lengths.mean())
        self._weights = {
            word: math.log(len(corpus) - len(found) + 0.5) - math.log(len(found) + 0.5)
            for word, found in self._counts.items()
        }
        self._floor = _FLOOR * (math.fsum(self._weights.values()) / len(self._weights))

    def get_scores(self, query: Sequence[str]) -> list[float]:
        scores: NDArray[np.float64] = np.zeros(len(self._norms))
        for word in query:
            if found := self._counts.get(word):
                positions, counts = np.fromiter(found, int), np.fromiter(found.values(), int)
                weight = self._floor if self._weights[word] < 0 else self._weights[word]
                scores[positions] += weight * (counts * (_K1 + 1) / (counts + self._norms[positions]))
        return list(scores.tolist())
