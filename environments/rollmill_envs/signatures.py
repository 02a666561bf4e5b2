"""Looking at users' functions: their names, their parameters and where they come from."""

import inspect
import os
import sys
from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, get_type_hints

from rollmill_envs.errors import InputError

_LIBRARY_FOLDERS = frozenset({"site-packages", "dist-packages", "rollmill_envs", "rollmill_tasks", "rollmill_workers"})


@cache
def is_library_file(file: str) -> bool:
    """Whether a source file is Python's, an installed package's or ours."""
    standard = file.startswith((os.path.dirname(inspect.__file__) + os.sep, "<frozen"))
    return standard or not _LIBRARY_FOLDERS.isdisjoint(file.split(os.sep))


def innermost(function: Callable[..., Any]) -> Any:
    """The function behind partials and decorators."""
    while isinstance(function := inspect.unwrap(function), partial):
        function = function.func
    return function


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def name_of(function: Callable[..., Any]) -> str:
    inner = innermost(function)
    return getattr(inner, "__name__", type(inner).__name__)


def named_parameters(function: Callable[..., Any], skip: int = 0) -> dict[str, inspect.Parameter]:
    """The parameters after the first `skip`, without *args and **kwargs. Types are evaluated, and Any if missing."""
    named = {}
    for name, parameter in list(inspect.signature(function).parameters.items())[skip:]:
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            named[name] = parameter.replace(annotation=_type_of(function, parameter))
    return named


def _type_of(function: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    if parameter.annotation is parameter.empty:
        return Any
    # One at a time, so that a name imported only for type checking does no harm on `db` or the result.
    holder = SimpleNamespace(__annotations__={"value": parameter.annotation})
    inner = innermost(function)
    scope = getattr(inner, "__globals__", None) or getattr(type(inner).__call__, "__globals__", {})
    try:
        return get_type_hints(holder, scope, include_extras=True)["value"]
    except NameError as error:
        raise InputError(
            f"{name_of(function)}: the type of {parameter.name!r} is unknown ({error}). Define it at module level."
        ) from None


def is_library_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return is_library_file(file) if file else kind.__module__ in sys.stdlib_module_names
