"""What a grader means by returning None.

No call can show that: a function whose asserts all held returns just as one that forgot its `return` does. So this one
question is put to its code, and where the code leaves a doubt there is no verdict.
"""

import dis
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from rollmill_envs.errors import InputError
from rollmill_envs.signatures import innermost, is_library_file, name_of


class _Shape(NamedTuple):
    returns_a_value: bool
    returns_false: bool
    asserts: bool
    drops_a_comparison: bool
    names: frozenset[str]


def meaning_of_none(grader: Callable[..., Any]) -> bool | None:
    """True if it only asserts, False if it has no other way to say no, and otherwise None."""
    function = _function_of(grader)
    if function is None:
        return None
    shape = _shape(function.__code__)
    if not shape.returns_a_value:
        return True
    return None if shape.returns_false or _asserts(grader, set()) else False


def refuse_if_it_cannot_fail(grader: Callable[..., Any]) -> None:
    function = _function_of(grader)
    if function is None or (shape := _shape(function.__code__)).returns_a_value:
        return
    if shape.drops_a_comparison:
        raise InputError(
            f"The grader {name_of(grader)} compares something and drops the answer, so it would always pass. "
            "Put `return` or `assert` before the comparison."
        )
    if not _asserts(grader, set()):
        raise InputError(
            f"The grader {name_of(grader)} neither returns a verdict nor asserts, so it would always pass. "
            "Return its answer. If what it calls does the asserting, end it with `return True`."
        )


def _function_of(value: Any) -> FunctionType | None:
    inner = innermost(value)
    candidates = (getattr(inner, "__func__", inner), type(inner).__call__)
    return next((candidate for candidate in candidates if isinstance(candidate, FunctionType)), None)


def _asserts(grader: Callable[..., Any], seen: set[CodeType]) -> bool:
    """Whether it asserts, itself or through a helper of the user's that returns nothing."""
    function = _function_of(grader)
    if function is None or function.__code__ in seen:
        return False
    code = function.__code__
    shape = _shape(code)
    if seen and (shape.returns_a_value or is_library_file(code.co_filename)):
        return False
    seen.add(code)
    return shape.asserts or any(_asserts(helper, seen) for helper in _helpers(grader, function, shape.names))


def _helpers(grader: Callable[..., Any], function: FunctionType, names: frozenset[str]) -> Iterator[Any]:
    """The functions that it names: directly, or on a module, a class or an object."""
    inner = innermost(grader)
    values = [getattr(inner, "__self__", inner), *(function.__globals__.get(name) for name in names)]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # Not assigned yet.
            values.append(cell.cell_contents)
    values += [inspect.getattr_static(value, name, None) for value in values if value is not None for name in names]
    return filter(callable, values)


@lru_cache(maxsize=1024)
def _shape(code: CodeType) -> _Shape:
    returned: list[object] = []
    raises = drops = False
    for previous, step in pairwise(dis.get_instructions(code)):
        if step.opname == "RETURN_CONST":
            returned.append(step.argval)
        elif step.opname == "RETURN_VALUE":
            returned.append(previous.argval if previous.opname == "LOAD_CONST" and not step.is_jump_target else ...)
        raises |= step.opname == "RAISE_VARARGS"
        drops |= previous.opname in ("COMPARE_OP", "CONTAINS_OP", "IS_OP") and step.opname == "POP_TOP"
    nested = [_shape(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    names = frozenset(code.co_names).union(*(shape.names for shape in nested))
    # The assertions of unittest, numpy and pandas are all named so.
    asserts = raises or any(shape.asserts for shape in nested) or any(name.startswith("assert") for name in names)
    return _Shape(
        any(value is not None for value in returned), any(value is False for value in returned), asserts, drops, names
    )
