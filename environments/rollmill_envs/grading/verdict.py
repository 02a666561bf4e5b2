"""What a check or a grade function returned. Anything but a verdict is its bug, and is never read as true or false."""

import math
import re
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from rollmill_envs.grade import LARGEST_METRIC, CheckResult, Grade, failed_checks


def as_grade(value: Any) -> Grade:
    """The verdict of a grade function."""
    value, detail = _with_detail(value)
    named = dict(value) if isinstance(value, Mapping) and "reward" in value else {}
    given = value.reward if isinstance(value, Grade) else named.pop("reward", value)
    if (reward := _number(given)) is None or not 0 <= reward <= 1:
        raise ValueError(
            f"The grade function returned {reprlib.repr(given)}. Return a bool, a number from 0 to 1, a Grade, "
            "or a dict of numbers that has `reward`."
        )
    if isinstance(value, Grade):
        passed, metrics = _holds(value.passed, "A Grade has passed ="), as_metrics(value.metrics)
        checks = list(map(_as_check, value.checks))
        if not (passed or value.differences or failed_checks(checks)):
            checks.append(CheckResult("grade", False, "goal", detail))
        return Grade(reward, passed, checks, differences=value.differences, metrics=metrics)
    is_whole = math.isclose(reward, 1)
    passed = _holds(named.pop("passed"), "The grade function returned passed =") if "passed" in named else is_whole
    checks = [CheckResult("grade", passed, "goal", detail)]
    return Grade(1.0 if is_whole else reward, passed, checks, metrics=as_metrics(named) if named else {})


def as_metrics(given: Any) -> dict[str, float]:
    """Without those that are None, which do not apply to this trial."""
    if not isinstance(given, Mapping | None):
        raise TypeError(f"A Grade has metrics = {reprlib.repr(given)}. Give a dict from names to numbers.")
    metrics = {}
    for name, value in (given or {}).items():
        if not (isinstance(name, str) and name and name.isprintable()):
            raise TypeError(f"A metric's name must be one line of text, not {reprlib.repr(name)}.")
        if value is not None:
            if (number := _number(value)) is None or not abs(number) <= LARGEST_METRIC:
                advice = "Give a finite number, or None where it does not apply."
                raise ValueError(f"The metric {name!r} is {reprlib.repr(value)}. {advice}")
            metrics[str.__str__(name)] = number
    return metrics


def as_answer(value: Any) -> tuple[bool, str]:
    """Whether a check holds, and the detail to show."""
    answer, detail = _with_detail(value)
    value = False if answer is None and value is not None else answer  # As in `return row and row["ok"], "why"`.
    return _holds(value.passed if isinstance(value, Grade | CheckResult) else value, "A check returned"), detail


def _as_check(given: Any) -> CheckResult:
    """Were an odd one to fail only where it is unmet, passes alone would be scored."""
    detail = "" if given.detail is None else str(given.detail)
    return CheckResult(str(given.name), bool(given.passed), given.kind, detail, getattr(given, "on_words", False))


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
