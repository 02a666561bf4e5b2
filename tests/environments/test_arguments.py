"""A tool's schema and its validator."""

import json
from dataclasses import dataclass
from datetime import date
from enum import Enum, IntEnum
from random import Random
from typing import Annotated, Any, Literal

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from typing_extensions import TypedDict

from rollmill import Suite, Task, Tool
from rollmill_envs.json_schema import as_meant


class Colour(Enum):
    RED = "red"


class Level(IntEnum):
    LOW = 1


class Line(BaseModel):
    sku: str
    n: int = 1


class Exact(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    on: date


@dataclass
class Point:
    x: float


class Entry(TypedDict):
    x: int


class Tree(BaseModel):
    children: list["Tree"] = []


class Cat(BaseModel):
    kind: Literal["cat"]
    id: str


class Dog(BaseModel):
    kind: Literal["dog"]
    id: int


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
DAY = "2030-01-02"
LEAVES = [
    *((str, "a"), (int, 7), (float, 2.5), (bool, False), (date, DAY), (Colour, "red"), (Level, 1), (Any, "7")),
    *((Literal["a", "b"], "b"), (Literal[2, 3], 2), (Annotated[int, Field(gt=0, le=9)], 9), (int | str, "7")),
    *((Line, {"sku": "s", "n": 2}), (Exact, {"on": DAY}), (Point, {"x": 1}), (Entry, {"x": 1})),
    *((Tree, {"children": [{"children": []}]}), (Pet, {"kind": "dog", "id": 3})),
]
STRAYS = [None, True, -1, 1, 7.0, 2.5, "", "a", "2.5", "null", DAY, [], ["a"], {}, {"x": 1}]


def some_type(rng, depth=2):
    """A type, and a value of it as JSON."""
    if not depth or rng.random() < 0.4:
        return rng.choice(LEAVES)
    kind, value = some_type(rng, depth - 1)
    return rng.choice(
        [
            (list[kind], [value, value]),
            (tuple[kind, int], [value, 1]),
            (dict[str, kind], {"k": value}),
            (dict[int, kind], {"1": value}),
            (kind | None, value),
        ]
    )


def spoiled(rng, value):
    if isinstance(value, dict) and value and rng.random() < 0.8:
        key = rng.choice(list(value))
        without = {name: item for name, item in value.items() if name != key}
        return rng.choice([without, value | {"more": value[key]}, *[value | {key: spoiled(rng, value[key])}] * 3])
    if isinstance(value, list) and value and rng.random() < 0.8:
        return [spoiled(rng, value[0]), *value[1:]]
    return rng.choice([json.dumps(value), *STRAYS])


def tool_of(kind, *default):
    def tool(db, value):
        return value

    tool.__annotations__, tool.__defaults__ = {"value": kind}, default
    return Tool.from_function(tool)


def takes(tool, arguments):
    try:
        tool.bind(None, arguments)
    except ValidationError:
        return False
    return True


def test_the_schema_and_the_validator_agree():
    rng, outcomes = Random(0), set()
    for _ in range(150):
        kind, value = some_type(rng)
        tool = tool_of(kind, *[None] * rng.randrange(2))
        Draft202012Validator.check_schema(tool.parameters)
        allows = Draft202012Validator(tool.parameters, format_checker=Draft202012Validator.FORMAT_CHECKER).is_valid
        assert "$ref" not in json.dumps(tool.parameters) or "Tree" in str(kind)
        assert allows({"value": value}) and takes(tool, {"value": value})
        for _ in range(30):
            arguments = spoiled(rng, {"value": value})
            if isinstance(arguments, dict):
                outcomes.add(taken := takes(tool, arguments))
                assert taken or not allows(arguments), (kind, arguments)
                assert taken == allows(as_meant(arguments, tool.parameters)), (kind, arguments)
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    ("kind", "sent", "received"),
    [
        (Line, '{"sku": "s"}', Line(sku="s")),
        (list[Line], ['{"sku": 12, "n": null}'], [Line(sku="12")]),
        (list[str], "['a', 'b']", ["a", "b"]),
        (Pet, {"kind": "cat", "id": 3}, Cat(kind="cat", id="3")),
        (Tree, {"children": ["{}"]}, Tree(children=[Tree()])),
        (str, 1042, "1042"),
        (str, '{"a": 1}', '{"a": 1}'),
        (str | None, "null", "null"),
        (str | None, None, None),
        (int | None, "None", None),
        (Literal[1, 2], "2", 2),
        (bool, "True", True),
        (float, "3", 3.0),
        (float, 3, 3.0),
        (str, "", ""),
        *((kind, nothing, "default") for kind in (int, date, Colour, Line) for nothing in (None, "", "null")),
    ],
)
def test_a_fair_call_is_taken_as_it_was_meant(kind, sent, received):
    got = tool_of(kind, "default").bind(None, {"value": sent})()
    assert (got, type(got)) == (received, type(received))


@pytest.mark.parametrize(
    ("kind", "sent"),
    [(int, True), (float, True), (int, 1.5), (float, "NaN"), (str, None), (str, ["a"]), (list[str], "a"), (Line, "{")],
)
def test_a_wrong_call_is_refused(kind, sent):
    assert not takes(tool_of(kind), {"value": sent})


def test_writing_out_references_leaves_a_suites_identity_alone():
    tool = tool_of(Line)
    declared = Tool("tool", "", tool.identity["function"]["parameters"], tool.run)
    assert declared.parameters["properties"]["value"] == {"$ref": "#/$defs/Line"}
    one, other = (Suite("s", tools=[each], tasks=[Task("t", "Go.", says="x")]).identity() for each in (tool, declared))
    assert one == other
