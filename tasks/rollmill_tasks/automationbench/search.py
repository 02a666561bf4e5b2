"""Makes upstream's two searches quick, with the same results."""

from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rollmill_tasks.upstream.private_import import PrivatePackage

SEARCH_TOOLS = frozenset({"api_search", "search_tools"})
_CACHED_TERMS = 4096


def speed_up_searches(package: PrivatePackage, zapier_schemas: Mapping[str, Mapping[str, Any]]) -> None:
    bm25, api, zapier = map(package.module, ("utils.bm25", "tools.api.search", "tools.zapier.meta"))

    def make_scorer(documents: list[str]) -> Any:
        return _remembering_terms(bm25.BM25Scorer(documents), bm25.tokenize)

    # `api_search` reloads its schemas and rebuilds its ranker on each call, and writes an index into the checkout.
    schemas = dict(sorted(api._load_schemas().items()))
    with TemporaryDirectory() as scratch:
        api.INDEX_FILE = Path(scratch, "index.txt")
        lines = api._ensure_index(schemas)
    api_scorer = cache(lambda: make_scorer(lines))
    api._load_schemas = lambda: schemas
    api._ensure_index = lambda _: lines
    api.BM25Scorer = lambda _: api_scorer()

    def parameters(tool: Callable[..., Any]) -> dict[str, Any]:
        schema = zapier_schemas[tool.__name__]["function"]["parameters"]
        return {key: value for key, value in schema.items() if key != "$defs"}

    zapier.BM25Scorer = make_scorer
    zapier.ToolRegistry._get_parameter_schema = staticmethod(parameters)


def _remembering_terms(scorer: Any, tokenize: Callable[[str], list[str]]) -> Any:
    """A query's score is the sum of its terms' scores. Adding them in order gives upstream's very floats."""
    score_all = scorer.scores
    zeros = score_all("")

    @lru_cache(_CACHED_TERMS)
    def hits(term: str) -> list[tuple[int, float]]:
        return [(index, score) for index, score in enumerate(score_all(term)) if score]

    def scores(query: str) -> list[float]:
        totals: list[float] = zeros.copy()
        for term in tokenize(query):
            for index, score in hits(term):
                totals[index] += score
        return totals

    scorer.scores = scores
    return scorer
