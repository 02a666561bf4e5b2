"""Assertions about a trial's final state."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rollmill_envs.errors import InputError
from rollmill_envs.signatures import name_of


@dataclass(frozen=True, slots=True)
class Check:
    name: str
    test: Callable[..., Any]
    guardrail: bool | None


def check(
    name: str | Callable[..., Any], test: Callable[..., Any] | None = None, *, guardrail: bool | None = None
) -> Check:
    """Name an assertion: `check("refunded", lambda db: ...)`, or `check(function)` to use the function's name.

    Args:
        test: Takes the final state. Returns whether it is right, or that and a detail to show; or uses `assert`.
        guardrail: A guardrail earns nothing by holding and fails the trial if broken; any other check is a goal.
            By default a check is a guardrail if it holds before the agent has done anything.
    """
    if test is None and callable(name):
        return Check(name_of(name), name, guardrail)
    if not isinstance(name, str) or not callable(test):
        raise InputError(f'{name!r} is not a check. Write check("what must hold", lambda db: ...).')
    return Check(name, test, guardrail)
