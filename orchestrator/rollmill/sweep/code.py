"""Digests of the user's source code. They say only that something may have changed: a replay decides whether it has.

Syntax trees are digested, so comments, layout, docstrings, a file's place and the version of Python do not count.
"""

import ast
import linecache
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from rollmill_envs.digest import digest
from rollmill_envs.signatures import innermost, is_library_file

_INERT_FIELDS = frozenset({"type_comment", "kind"})
_TIME_LIMIT = re.compile(r"timeout|deadline|wait_for|call_later|call_at|move_on_after|fail_after|\.cancel\(", re.I)


def source_of(function: Callable[..., Any]) -> str | None:
    """The file, or the notebook's cell, that defines one of the user's functions."""
    inner = innermost(function)
    code = getattr(inner, "__code__", None) or getattr(type(inner).__call__, "__code__", None)
    return None if code is None or is_library_file(code.co_filename) else code.co_filename


def code_digest(sources: Iterable[str]) -> str:
    """Of these files and cells, and of the modules beside them that they import, wherever in their code."""
    texts = [_text(file) for file in with_imports(sources)]
    return digest(sorted({_read(text)[0] for text in texts}))


def may_limit_time(files: Iterable[str]) -> bool:
    """Whether it is worth replaying this code at the pace of its record, which takes as long as the models did."""
    return any(_TIME_LIMIT.search(_text(file)) for file in files)


def with_imports(sources: Iterable[str]) -> set[str]:
    found: set[str] = set()
    pending = [(file, _root(Path(file))) for file in set(sources)]
    while pending:
        file, root = pending.pop()
        if file not in found:
            found.add(file)
            pending += [(str(module), root) for module in _imported(Path(file), root)]
    return found


def _text(file: str) -> str:
    linecache.checkcache(file)
    return "".join(linecache.getlines(file))


def _root(file: Path) -> Path:
    """The folder from which absolute imports start."""
    return next((folder for folder in file.parents if not (folder / "__init__.py").is_file()), file.parent)


def _imported(file: Path, root: Path) -> Iterator[Path]:
    if not file.is_file():
        return
    for level, name in _read(_text(str(file)))[1]:
        parts = name.split(".") if name else []
        if level:
            starts = list(file.parents[level - 1 : level])
        elif is_library_file(str(file)):  # an installed suite's own package counts, and the others beside it do not
            starts = [root] * file.is_relative_to(root / parts[0])
        else:
            starts = [file.parent, root]
        for start in starts:
            for count in range(len(parts) + 1):
                place = start.joinpath(*parts[:count])
                candidates = [place / "__init__.py", place.parent / f"{place.name}.py"] if count else []
                yield from filter(Path.is_file, candidates)


@lru_cache(maxsize=256)
def _read(text: str) -> tuple[str, list[tuple[int, str]]]:
    """A digest of the syntax, and the level and name of each module that may be imported."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
        shape = digest(_shape(tree))
    except (SyntaxError, ValueError, RecursionError):
        return digest(text.encode(errors="replace")), []
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imports += [(node.level, ".".join(filter(None, [node.module, alias.name]))) for alias in node.names]
    return shape, imports


def _shape(node: Any) -> Any:
    """Without docstrings, and without the empty fields that each version of Python adds."""
    if isinstance(node, list):
        return [
            _shape(item) for item in node if not (isinstance(item, ast.Expr) and isinstance(item.value, ast.Constant))
        ]
    if isinstance(node, ast.JoinedStr):
        return ["text", _shape([part for part in node.values if getattr(part, "value", None) != ""])]
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = ((name, value) for name, value in ast.iter_fields(node) if name not in _INERT_FIELDS)
    return [type(node).__name__, {name: _shape(value) for name, value in fields if value not in (None, [])}]
