"""Policy search in the process, where upstream runs a Typesense server."""

from collections.abc import Sequence
from functools import cache, cached_property, lru_cache
from typing import Any

from rollmill_envs.errors import InputError
from rollmill_envs.search import SearchIndex
from rollmill_tasks.thinkingbox.dataset import Source

_MAX_HITS = 10
_NO_DISTANCE = 2.0
"""What upstream reports for a hit that has no vector distance."""


class PolicySearch:
    """BM25, behind the two methods that upstream's tools call on their index."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._names = [source.name for source in sources for _ in source.snippets]
        self._texts = [text for source in sources for text in source.snippets]
        self._ranked = lru_cache(4096)(self._rank)

    def set_allowed_search_sources(self, sources: list[str]) -> None:
        """The tools only ever lift the filter."""

    def universal_search_with_full_text(self, query: str, keywords: object = None) -> list[dict[str, Any]]:
        ranked = self._ranked(query)[:_MAX_HITS] if self._texts else []
        return [
            {"source": self._names[hit], "score": score, "vector_distance": distance, "text": self._texts[hit]}
            for hit, score, distance in ranked
        ]

    @cached_property
    def _index(self) -> SearchIndex:
        return SearchIndex(f"{name} {text}" for name, text in zip(self._names, self._texts, strict=True))

    def _rank(self, query: str) -> list[tuple[int, int, float]]:
        """Each text's position, score and distance, best first. As in a vector search, every text is a hit."""
        matches = self._index.top(query, len(self._texts))
        scores = {hit: len(matches) - rank for rank, hit in enumerate(matches)}
        order = sorted(range(len(self._texts)), key=lambda hit: -scores.get(hit, 0))
        return [(hit, scores.get(hit, 0), _NO_DISTANCE) for hit in order]


class E5Search(PolicySearch):
    """Ordered by the cosine distance of e5 embeddings, as upstream orders its hits."""

    def __init__(self, sources: Sequence[Source], model: str) -> None:
        super().__init__(sources)
        self._model = _load_model(model)

    @cached_property
    def _vectors(self) -> Any:
        return self._embed([f"passage: {text}" for text in self._texts])

    def _embed(self, texts: list[str]) -> Any:
        return self._model.encode(texts, normalize_embeddings=True, show_progress_bar=False)

    def _rank(self, query: str) -> list[tuple[int, int, float]]:
        distances = 1 - self._vectors @ self._embed([f"query: {query}"])[0]
        # Rounded, so that a trial replays on a processor whose last digits differ.
        hits = [(hit, score, round(float(distances[hit]), 4)) for hit, score, _ in super()._rank(query)]
        return sorted(hits, key=lambda hit: hit[2])


@cache
def _load_model(name: str) -> Any:
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError:
        message = "`search: e5` needs an extra. In rollmill's checkout, run: pip install '.[thinkingbox-e5]'"
        raise InputError(message) from None
    try:
        return SentenceTransformer(name, device="cpu")
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load {name}: {error} Set `e5_model` to a folder that holds the model.") from None
