"""tau2-bench (sierra-research/tau2-bench, MIT): its four text domains, on upstream's own tools and data."""

import sys
from pathlib import Path
from typing import Literal

from rollmill_envs.errors import InputError
from rollmill_envs.hints import check_choice
from rollmill_tasks.tau2_bench.benchmark import Tau2Bench
from rollmill_tasks.tau2_bench.domains import DOMAIN_NAMES
from rollmill_tasks.tau2_bench.files import data_folder, has_data, install

RETRIEVAL = ("bm25", "bm25_grep", "grep_only", "golden_retrieval", "full_kb", "no_knowledge")
_NEEDS = {
    **{
        f"{provider}_embeddings{reranker}{grep}": "an embedding API"
        for provider in ("openai", "qwen")
        for reranker in ("", "_reranker")
        for grep in ("", "_grep")
    },
    **dict.fromkeys(("bm25_reranker", "bm25_reranker_grep"), "a reranking model"),
    **dict.fromkeys(("terminal_use", "terminal_use_write"), "a sandboxed shell"),
    **dict.fromkeys(("alltools", "AllTools", "alltools-qwen"), "an embedding API and a sandboxed shell"),
}


def suite(
    domain: Literal["airline", "retail", "telecom", "banking_knowledge"],
    split: Literal["base", "train", "test", "small", "full"] = "base",
    retrieval: str = "bm25",
    path: Path | None = None,
) -> Tau2Bench:
    """One split of one domain, from the checkout in `path` or else the data folder, which is filled if need be.

    Only banking_knowledge uses `retrieval`.
    """
    check_choice("domain", domain, DOMAIN_NAMES)
    if retrieval in _NEEDS:
        raise InputError(
            f"The retrieval variant {retrieval!r} needs {_NEEDS[retrieval]}, which rollmill does not connect. "
            f"Choose from: {', '.join(RETRIEVAL)}."
        )
    check_choice("retrieval", retrieval, RETRIEVAL)
    checkout = data_folder() if path is None else Path(path)
    if path is None and not has_data(checkout, domain):
        print(f"Getting tau2-bench's code and data (28 MB) into {checkout}", file=sys.stderr)
        install(checkout)
    return Tau2Bench(checkout.absolute(), domain, split, retrieval)
