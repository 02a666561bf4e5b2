"""States of ordinary Python types behave, and are graded, as the plain objects would be."""

import copy
import json
import pickle
import threading
from collections import Counter, OrderedDict, defaultdict
from dataclasses import asdict, dataclass
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import PurePath
from typing import Any, NamedTuple

import msgspec
import numpy as np
import orjson
import pytest
import yaml
from pydantic import BaseModel, Field, SecretStr

from rollmill import InfrastructureError, Suite, Task, call
from rollmill_envs.grading.leeway import real_differences
from rollmill_envs.state.snapshot import BaseState
from tests.support.episodes import play

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)
EAST = NOON.astimezone(timezone(timedelta(hours=2)))


class User(BaseModel):
    password: SecretStr = SecretStr("hunter2")
    locked: bool = Field(False, exclude=True)
    seen_at: Any = Field(None, serialization_alias="seenAt")


@dataclass
class Box:
    content: Any


class Pair(NamedTuple):
    left: int
    right: int


class Stamp(msgspec.Struct):
    at: int


class Entity:
    def __init__(self, status):
        self.status, self.itself = status, self

    def __eq__(self, other):
        return True


async def grade_of(expected, actual, start=None, **leeway):
    """The solution stores one value as a row, and the agent another."""

    def put(db, which: int):
        db["t"]["k"] = copy.deepcopy([expected, actual][which])

    task = Task("t", "Go.", solution=[call("put", which=0)], **leeway)
    suite = Suite("s", state={"t": {"k": start}}, tools=[put], tasks=[task])
    return (await play(suite, [call("put", which=1)]))[1]


@pytest.mark.parametrize("wrap", [lambda value: value, Box, lambda value: {"field": [value]}])
@pytest.mark.parametrize(
    ("expected", "actual", "passes"),
    [
        (Decimal("12.5"), Decimal("12.50"), True),
        (Decimal("12.5"), "12.5", False),
        (NOON, EAST, True),
        (NOON, NOON.replace(tzinfo=None), False),
        ({7: 1}, {"7": 1}, False),
        ((1, 2), [1, 2], False),
        ({0.1 + 0.2, NOON}, frozenset({0.3, EAST}), True),
        (Counter(a=1, b=0), Counter(a=1), True),
        (OrderedDict(a=1, b=2), OrderedDict(b=2, a=1), False),
        (OrderedDict(a=1, b=2), {"b": 2, "a": 1}, True),
        (Box(1), {"content": 1}, False),
        (User(), User(password="hunter2"), True),
        (User(), User(password="other"), False),
        (User(), User(locked=True), False),
        (Entity("paid"), Entity("paid"), True),
        (Entity("paid"), Entity("void"), False),
        (PurePath("a/b"), PurePath("a", "b"), True),
        (np.array([1, np.nan]), np.array([1.0, np.nan]), True),
        (np.arange(5000), np.arange(5000) * (np.arange(5000) != 2500), False),
        (np.int64(3), 3, True),
    ],
)
async def test_states_are_compared_as_values(wrap, expected, actual, passes):
    for start in (None, wrap(expected), wrap(actual)):
        grade = await grade_of(wrap(expected), wrap(actual), start)
        assert grade.passed is passes
        assert b"hunter2" not in msgspec.json.encode(grade)


async def test_a_stored_grade_masks_a_bare_secret():
    grade = await grade_of(SecretStr("hunter2"), {"key": {SecretStr("hunter2")}}, Entity(SecretStr("hunter2")))
    assert not grade.passed
    assert b"hunter2" not in msgspec.json.encode(grade)


@pytest.mark.parametrize(
    ("expected", "actual", "leeway"),
    [
        (Box([Decimal("10"), Decimal("9.0")]), Box([Decimal("9"), Decimal("1E+1")]), {"unordered": "t.k.content"}),
        ([User(), User(password="b")], [User(password="b"), User()], {"unordered": "t.k"}),
        (OrderedDict(a=1, b=2), OrderedDict(b=2, a=1), {"unordered": "t.k"}),
        (User(seen_at=1), User(seen_at=2), {"ignore": "t.*.seen_at"}),
        (User(seen_at=1), User(seen_at=2), {"ignore": "t.*.seenAt"}),
        (Pair(0, 1), Pair(0, 2), {"ignore": "t.*.right"}),
        (Stamp(1), Stamp(2), {"ignore": "t.*.at"}),
    ],
)
async def test_paths_reach_into_objects(expected, actual, leeway):
    assert not (await grade_of(expected, actual)).passed
    assert (await grade_of(expected, actual, **leeway)).passed


def test_what_two_sessions_start_with_may_differ():
    solved, db = (BaseState({"t": {"k": {"made": n, "n": 0}}}).fork() for n in (1, 2))
    solved["t"]["k"]["n"] = db["t"]["k"]["n"] = 1
    assert real_differences(Task("t"), solved, db) == []
    db["t"]["k"]["n"] = 2
    assert [found.field for found in real_differences(Task("t"), solved, db)] == ["n"]


def test_a_write_of_an_equal_value_is_kept():
    db = BaseState({"t": {"k": Box(NOON)}}).fork()
    db["t"]["k"].content = EAST
    assert (db.changes(), db.changed_rows(), db["t"]["k"].content.hour) == ([], [], 14)


@pytest.mark.parametrize("size", [1, 300])
def test_scanned_rows_and_tables_serialize_as_plain_ones(size):
    rows = {str(i): {"to": {"zip": i}, "tags": [{"n": 1}]} for i in range(size)}
    db = BaseState({"t": rows}).patched({"t": {"new": {"tags": []}}}).fork()
    rows["new"] = {"tags": []}
    for side in (db["t"], rows):
        next(iter(side.values()))["to"]["zip"] = -1
    for dump in (yaml.safe_dump, yaml.dump, json.dumps, orjson.dumps, msgspec.json.encode):
        assert dump(db["t"]) == dump(rows)
        assert dump(list(db["t"].values())) == dump(list(rows.values()))
        assert dump(dict(db["t"].shared_items())) == dump(rows)
    assert yaml.safe_dump(db) == yaml.safe_dump({"t": rows})
    assert copy.copy(db["t"]) == pickle.loads(pickle.dumps(db["t"])) == asdict(Box(db["t"]))["content"] == rows


@pytest.mark.parametrize("kind", [dict, OrderedDict, lambda rows: defaultdict(int, rows)])
def test_a_table_equals_any_dict_with_its_rows(kind):
    rows = {"zip": "1", "tags": {2}}
    db = BaseState({"orders": {"o": {"to": {"zip": "1"}}}, "home": {"zip": "1"}, "t": rows}).fork()
    assert [order["to"] == db["home"] for order in db["orders"].values()] == [True]
    assert kind(rows) == db["t"]
    db["t"]["tags"].add(3)
    assert kind(rows) != db["t"]


def test_a_comparison_that_would_reach_shared_objects_is_an_error():
    rows = {i: Box(i) for i in range(50)}
    db = BaseState({"t": rows}).fork()
    with pytest.raises(InfrastructureError, match="Box"):
        _ = OrderedDict(rows) == db["t"]
    assert db["t"] == OrderedDict(rows)


@pytest.mark.parametrize("kind", [Counter, OrderedDict, lambda rows: defaultdict(int, rows)])
def test_a_patch_merges_with_a_dict_subclass(kind):
    for base, patch in [(kind({"a": 1}), {"b": 2}), ({"a": 1}, kind({"b": 2}))]:
        table = BaseState({"t": base}).patched({"t": patch}).fork()["t"]
        assert (type(table), list(table.items())) == (type(kind({})), [("a", 1), ("b", 2)])


async def test_data_frames():
    pd = pytest.importorskip("pandas", reason="needs pandas")
    frame = pd.DataFrame({"n": [1, 2], "note": [None, "x"], "tags": [[], []]}, index=[0, 0])
    db = BaseState({"df": frame}).fork()
    assert (len(db["df"]), db.changes()) == (2, [])
    db["df"]["tags"].iloc[0].append(1)
    assert (len(db.changes()), list(frame["tags"])) == (1, [[], []])
    assert (await grade_of(frame, frame.astype({"n": float}))).passed
    for other in (frame.assign(n=[1, 3]), frame.rename(columns={"n": "m"}), frame.iloc[::-1], frame.iloc[:0]):
        assert not (await grade_of(frame, other)).passed
    assert (await grade_of(frame, frame.assign(n=0), ignore="t.k.*.n")).passed


@pytest.mark.parametrize("size", [1, 300])
def test_no_way_of_reading_hands_out_a_shared_object(size):
    state = {"t": {i: {"box": Box([]), "deep": [{"tags": set()}]} for i in range(size)}}
    base = BaseState(state).patched({"t": {0: {"n": 1}}})
    state["t"][0]["n"] = 1

    def changed(db):
        db["t"][0]["n"] = 2
        return db.changed_rows()[0][2]

    for read in (lambda db: dict(db["t"].shared_items())[0], lambda db: next(iter(db["t"].values())), changed):
        row = read(base.fork())
        dict.__getitem__(row, "box").content.append(1)
        row["deep"][0]["tags"].add(1)
        assert base.fork() == state


async def test_graders_and_tools_get_their_own_arguments():
    def note(db, row: dict, seen: list = []):  # noqa: B006
        seen.append(1)
        db["t"]["k"] = [row, seen]

    def grade(db, task, before):
        held = [task.metadata["left"], task.state["t"]["left"], task.solution[0].arguments["row"]["left"]]
        return all(items.pop() for items in [*held, before["t"]["left"]]) and db["t"]["k"][1] == [1]

    step = call("note", row={"left": [1]})
    task = Task("t", "Go.", solution=[step], grade=grade, metadata={"left": {1}}, state={"t": {"left": [1]}})
    suite = Suite("s", tools=[note], tasks=[task])
    assert [(await play(suite, [step]))[1].passed for _ in range(3)] == [True] * 3


async def test_what_cannot_be_copied_is_an_error_that_names_it():
    def keep(db):
        db["lock"] = threading.Lock()

    with pytest.raises(InfrastructureError, match="copy of a lock"):
        await play(Suite("s", tools=[keep], tasks=[Task("t", "Go.", solution=[])]), [call("keep")])
