"""Generated states and tools, graded by a suite and by `deepcopy` and `==`."""

import copy
import os
import random
from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum, StrEnum
from typing import Any

import msgspec
from pydantic import BaseModel, Field, SecretStr

from rollmill import Suite, Task, call
from tests.support.episodes import play


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


class Size(StrEnum):
    BIG = "big"


@dataclass
class Record:
    a: Any
    b: Any


class Model(BaseModel):
    a: Any
    b: Any = Field(exclude=True)


NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)
KEYS = ["a", "b", 7, "7"]
# Each group is equal under ==, and many values of different groups look alike as JSON.
# There is no 0 or 1 beside the bools, which is where the leeway is stricter than ==.
SPELLINGS = [
    [250, 250.0, Decimal("250.00")],
    [Decimal("12.5"), Decimal("12.50"), 12.5],
    [NOON, NOON.astimezone(timezone(timedelta(hours=2)))],
    [Size.BIG, "big"],
    *([value] for value in ("250", "12.5", "red", None, True, False, NOON.replace(tzinfo=None), *Colour)),
    *([SecretStr(text)] for text in ("secret one", "secret two")),
]


def some_value(rng, spell, depth):
    """`rng` decides what it equals, and `spell` only how it is written."""
    shape = rng.randrange(12) if depth else 0
    if shape < 3:
        return spell.choice(rng.choice(SPELLINGS))
    if shape == 3:
        return {some_value(rng, spell, 0) for _ in range(rng.randrange(3))}
    if shape == 4:
        return Counter({key: rng.choice([2, 3]) for key in rng.sample(KEYS, 2)})
    a, b = (some_value(rng, spell, depth - 1) for _ in range(2))
    if shape < 9:
        return [[a, b], (a, b), Record(a, b), Model(a=a, b=b)][shape - 5]
    return some_dict(rng, zip(rng.sample(KEYS, rng.randrange(3)), (a, b), strict=False))


def some_dict(rng, pairs):
    return rng.choice([dict, dict, dict, OrderedDict, lambda pairs: defaultdict(list, pairs)])(pairs)


def some_state(rng):
    tables = {name: some_dict(rng, [(key, some_value(rng, rng, 2)) for key in rng.sample(KEYS, 3)]) for name in "ab"}
    return tables | {"c": some_value(rng, rng, 2), "bag": [], "new": {}, "noise": Record(None, None)}


def children(node, how):
    if isinstance(node, dict):
        return [[node[key] for key in node], list(node.values()), [row for _, row in node.items()]][how]
    if isinstance(node, Record | Model):
        return [node.a, node.b]
    return list(node) if isinstance(node, list | tuple) else []


def write(node, rng, spell):
    key, value, remove = rng.choice(KEYS), some_value(rng, spell, rng.randrange(3)), rng.random() < 0.3
    if isinstance(node, Counter):
        node[key] += 2
    elif isinstance(node, dict):
        old = node.pop(key, value) if remove else value
        if not remove or rng.random() < 0.5:
            node[key] = old
    elif isinstance(node, list):
        node.reverse() if remove else node.append(value)
    elif isinstance(node, set):
        node.add(some_value(rng, spell, 0))
    elif isinstance(node, Record | Model):
        setattr(node, rng.choice("ab"), value)


def act(db, seed: int, spelling: int):
    """One of a family of tools: each seed walks to some place, in its own way, and writes there."""
    rng, spell = random.Random(seed), random.Random(spelling)
    name = rng.choice([*"aaabbbc", "bag", "new", "noise", "top"])
    if name == "top":
        db[rng.choice("cd")] = some_value(rng, spell, 1)
    elif name == "bag":
        db["bag"].insert(spell.randrange(3), some_value(rng, spell, 1))
    elif name == "new":
        db["new"][spell.random()] = some_value(rng, spell, 1)
    elif name == "noise":
        db["noise"].a = some_value(spell, spell, 1)
    else:
        node = db[name]
        for _ in range(rng.randrange(3)):
            node = rng.choice(children(node, rng.randrange(3)) or [node])
        write(node, rng, spell)


def plainly(state, steps):
    state = copy.deepcopy(state)
    for step in steps:
        act(state, **step.arguments)
    return state


def equal(a, b, leeway):
    if not leeway:
        return a == b
    a, b = (side | {"new": list(side["new"].values()), "noise": side["noise"].b} for side in (a, b))
    bags = [(a.pop(name), b.pop(name)) for name in ("bag", "new")]
    return a == b and all(x.count(item) == y.count(item) for x, y in bags for item in x + y)


async def test_the_verdict_is_that_of_deepcopy_and_equality():
    verdicts = Counter()
    for number in range(int(os.environ.get("ROLLMILL_VERDICT_STATES", 300))):
        rng = random.Random(number)

        def step(seed=None, rng=rng):
            return call("act", seed=rng.getrandbits(32) if seed is None else seed, spelling=rng.getrandbits(32))

        state, solution = some_state(rng), [step() for _ in range(rng.randrange(1, 5))]
        leeway = {"unordered": ["bag", "new"], "ignore": "noise.a"} if number % 2 else {}
        suite = Suite("s", state=state, tools=[act], tasks=[Task("t", "Go.", solution=solution, **leeway)])
        goal = plainly(state, solution)
        agents = {
            "solution": solution,
            "idle": [],
            "respelled": [step(known.arguments["seed"]) for known in solution],
            "reordered": rng.sample(solution, len(solution)),
            "short": solution[:-1],
            "long": [*solution, step()],
        }
        for name, steps in agents.items():
            final = plainly(state, steps)
            seen, grade = await play(suite, steps)
            assert not any(observation.error for observation in seen)
            assert grade.passed == equal(goal, final, leeway), (number, name, grade.differences)
            assert grade.changes or final == state
            assert b"secret " not in msgspec.json.encode(grade)
            verdicts[name, grade.passed] += 1
    assert not verdicts["solution", False]
    assert all(verdicts[name, passed] for name in agents.keys() - {"solution"} for passed in (True, False))
    print(verdicts)
