"""A digest of a function's syntax, which unlike its bytecode is the same under every version of Python."""

import ast
import linecache
import warnings
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType
from typing import Any

from rollmill_envs.digest import digest

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_INERT_FIELDS = frozenset({"annotation", "returns", "type_comment", "kind"})


def syntax_digest(code: CodeType) -> str | None:
    """None unless the source is at hand and still compiles to this code."""
    compiled, by_line = _read(code.co_filename)
    if code not in compiled:
        return None
    found = [node for node in by_line[code.co_firstlineno] if getattr(node, "name", "<lambda>") == code.co_name]
    if len(found) > 1:  # Lambdas on one line: it is the innermost, so the last, whose body holds its instructions.
        found = [node for node in found if isinstance(node, ast.Lambda) and _holds(node.body, code)]
    if not found:
        return None
    return digest(_shape([isinstance(found[-1], ast.AsyncFunctionDef), found[-1].args, found[-1].body]))


def _read(file: str) -> tuple[set[CodeType], dict[int, list[_Function]]]:
    linecache.checkcache(file)
    lines = linecache.getlines(file)
    if file not in _parsed or _parsed[file][0] is not lines:
        _parsed[file] = lines, _parse("".join(lines), file)
    return _parsed[file][1]


_parsed: dict[str, tuple[list[str], tuple[set[CodeType], dict[int, list[_Function]]]]] = {}


def _parse(source: str, file: str) -> tuple[set[CodeType], dict[int, list[_Function]]]:
    """A file's code objects, and its functions by first line, outer ones first."""
    by_line: dict[int, list[_Function]] = defaultdict(list)
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
            module = compile(tree, file, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return set(), by_line
    for node in ast.walk(tree):
        if isinstance(node, _Function):
            by_line[min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])].append(node)
    return set(_nested(module)), by_line


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


def _holds(body: ast.expr, code: CodeType) -> bool:
    start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    ends = [(line, column) for _, line, _, column in code.co_positions() if line and column]
    return bool(ends) and all(start < place <= end for place in ends)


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
