"""Upstream's domain code, imported without its runner, and the prompts that are in the runner's source."""

import ast
import itertools
import os
import tomllib
import uuid
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from rollmill_tasks.tau2_bench.files import PACKAGE
from rollmill_tasks.upstream.calculator import evaluate
from rollmill_tasks.upstream.private_import import PrivatePackage, module_like

next_uuid: ContextVar[Callable[[], uuid.UUID]] = ContextVar("next_uuid")
"""What upstream's `uuid4` does."""


def _nothing(*args: object, **kwargs: object) -> None:
    pass


def _bm25(corpus: list[list[str]]) -> Any:
    from rollmill_tasks.tau2_bench.bm25 import BM25Okapi

    return BM25Okapi(corpus)


@cache
def load_package(checkout: Path) -> PrivatePackage:
    # Tools store what the model sent, of whatever type. Upstream hides this warning too.
    warnings.filterwarnings("ignore", "Pydantic serializer warnings:", UserWarning)
    ticks = itertools.count()
    stand_ins = {
        "loguru": SimpleNamespace(logger=SimpleNamespace(debug=_nothing, info=_nothing, warning=_nothing)),
        "dotenv": SimpleNamespace(load_dotenv=_nothing),
        "os": module_like(os, environ={}, getenv=_nothing),  # TAU2_DATA_DIR would lead it away from the pinned data
        "toml": SimpleNamespace(load=lambda file: tomllib.loads(file.read())),
        "uuid": module_like(uuid, uuid4=lambda: next_uuid.get()()),
        "time": SimpleNamespace(perf_counter=lambda: next(ticks) / 1e9),  # a search tells the model how long it took
        "rank_bm25": SimpleNamespace(BM25Okapi=_bm25),
        # What follows is imported and never used.
        "addict": SimpleNamespace(Dict=None),
        "deepdiff": SimpleNamespace(DeepDiff=None),
        "tau2.knowledge.embeddings_cache": SimpleNamespace(get_cached_docs=_nothing, set_cached_docs=_nothing),
        "tau2.knowledge.retrievers.cosine_retriever": SimpleNamespace(CosineRetriever=None),
        # It would register every kind of retrieval, with its API client.
        "tau2.knowledge": SimpleNamespace(_ensure_registered=_nothing),
    }
    built_ins = {"eval": lambda expression, *scopes: evaluate(expression)}  # `9**9**9` would never return
    return PrivatePackage(checkout / PACKAGE, stand_ins, built_ins=built_ins, run_init=False)


class Prompts:
    """Templates for `str.format`, but for the greeting and the system messages that have no fields."""

    def __init__(self, checkout: Path) -> None:
        agent = _texts(checkout / PACKAGE / "agent/llm_agent.py")
        self.agent, self.agent_instruction = agent["SYSTEM_PROMPT"], agent["AGENT_INSTRUCTION"]
        self.greeting = _texts(checkout / PACKAGE / "orchestrator/orchestrator.py")["DEFAULT_FIRST_AGENT_MESSAGE"]
        self.user = _texts(checkout / PACKAGE / "user/user_simulator.py")["SYSTEM_PROMPT"]
        self.guidelines, self.guidelines_with_tools = (
            (checkout / f"data/tau2/user_simulator/simulation_guidelines{kind}.md")
            .read_text(encoding="utf-8")
            .replace("<PERSONA_GUIDELINES>", "")
            for kind in ("", "_tools")
        )
        judge = _texts(checkout / PACKAGE / "evaluator/evaluator_nl_assertions.py")
        self.judge_system, self.judge = judge["system_prompt"], judge["user_prompt"]


load_prompts = cache(Prompts)


def _texts(path: Path) -> dict[str, str]:
    """The first text that the file assigns to each name."""
    texts: dict[str, str] = {}
    for node in ast.walk(ast.parse(path.read_bytes())):
        match node:
            case ast.Assign([ast.Name(name)], value) if text := _text(value):
                texts.setdefault(name, text)
    return texts


def _text(node: ast.expr) -> str:
    match node:
        case ast.Constant(str(text)):
            return text
        case ast.JoinedStr(parts):
            return "".join(map(_text, parts))
        case ast.FormattedValue(ast.Name(name)):
            return f"{{{name}}}"
        case ast.Call(ast.Attribute(value, "strip")):
            return _text(value).strip()
        case ast.Call(keywords=keywords):
            return "".join(_text(keyword.value) for keyword in keywords if keyword.arg == "content")
    return ""
