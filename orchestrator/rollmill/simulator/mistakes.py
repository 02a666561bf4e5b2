"""Seeded mistakes in a task's solution."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from random import Random
from typing import Any

from rollmill_envs.protocol import Call

_WEAK = re.compile(r"(?<![a-z])(small|mini|nano|tiny|haiku|flash|weak)(?![a-z])")
_STRONG = re.compile(r"(?<![a-z])(large|big|opus|pro|strong)(?![a-z])")


def mistake_chance(base: float, task: str, model: str, temperature: float) -> float:
    """`base`, with its odds moved by the task's difficulty, the model's name and the temperature."""
    if base in (0, 1):
        return base
    name = model.lower()
    weakness = 0.8 if _WEAK.search(name) else -0.8 if _STRONG.search(name) else Random(name).uniform(-0.5, 0.5)
    difficulty = Random(task).gauss(0, 1.2)
    odds = base / (1 - base) * math.exp(difficulty + weakness + 0.6 * min(temperature, 2))
    return odds / (1 + odds)


def with_mistake(solution: Sequence[Call], random: Random) -> list[Call]:
    """Drop, alter or add one call. As with a real agent, some mistakes do no harm."""
    calls = list(solution)
    if not calls:
        return calls
    # Solutions tend to read first and write last, and a slip in a read changes nothing.
    position = max(random.randrange(len(calls)), random.randrange(len(calls)))
    kind = random.choice(("drop", "alter", "extra"))
    if kind == "drop":
        del calls[position]
    else:
        wrong = replace(calls[position], arguments=altered(dict(calls[position].arguments), random))
        calls[position : position + 1] = [wrong] if kind == "alter" else [calls[position], wrong]
    return calls


def altered(value: Any, random: Random) -> Any:
    """A copy with one leaf changed to another of its type."""
    match value:
        case bool():
            return not value
        case int() | float():
            return value + random.choice((1, 2, 10))
        case str() if value[-1:].isdecimal():
            return value[:-1] + str((int(value[-1]) + 1) % 10)
        case str():
            return value + "s"
        case dict() if value:
            key = random.choice(list(value))
            return {**value, key: altered(value[key], random)}
        case list() | tuple() if value:
            position = random.randrange(len(value))
            return [*value[:position], altered(value[position], random), *value[position + 1 :]]
    return value
