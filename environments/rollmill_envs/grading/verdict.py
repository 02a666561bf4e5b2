"""What a check or a grade function returned. Anything but a verdict is its bug, and is never read as true or false."""

import math
import re
import reprlib
from collections.abc import Iterator
from typing import Any

from rollmill_envs.grade import CheckResult, Grade


def as_grade(value: Any) -> Grade:
    """The verdict of a grade function."""
    value, detail = _with_detail(value)
    given = value.reward if isinstance(value, Grade) else value
    if (reward := _number(given)) is None or not 0 <= reward <= 1:
        raise ValueError(
            f"The grade function returned {reprlib.repr(given)}. Return a bool, a number from 0 to 1, or a Grade."
        )
    if isinstance(value, Grade):
        return Grade(reward, _holds(value.passed, "A Grade has passed ="), value.checks, differences=value.differences)
    passed = math.isclose(reward, 1)
    return Grade(1.0 if passed else reward, passed, [CheckResult("grade", passed, "goal", detail)])


def as_answer(value: Any) -> tuple[bool, str]:
    """Whether a check holds, and the detail to show."""
    answer, detail = _with_detail(value)
    value = False if answer is None and value is not None else answer  # As in `return row and row["ok"], "why"`.
    return _holds(value.passed if isinstance(value, Grade | CheckResult) else value, "A check returned"), detail


def _holds(value: Any, source: str) -> bool:
    if isinstance(value, re.Match):
        return True
    if (number := _number(value)) in (0, 1):
        return number == 1
    if number is not None:
        advice = "Compare it with something. A reward goes in `grade`."
    elif isinstance(value, list | tuple | Iterator):
        advice = "Wrap several answers in all() or any()."
    else:
        advice = "Return True or False, or that and a detail."
    raise TypeError(f"{source} {reprlib.repr(value)}, which is neither true nor false. {advice}")


def _number(value: Any) -> float | None:
    return float(value) if hasattr(value, "__float__") and not isinstance(value, str) else None


def _with_detail(value: Any) -> tuple[Any, str]:
    """A pair is an answer and something to show, unless it is two answers."""
    if isinstance(value, tuple) and len(value) == 2:
        answer, detail = value
        is_bool = isinstance(detail, bool) or (getattr(detail, "shape", None) == () and detail.dtype == bool)
        if not is_bool and not hasattr(detail, "__await__"):
            return answer, "" if detail is None else str(detail)
    return value, ""
