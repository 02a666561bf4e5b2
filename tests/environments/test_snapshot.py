import asyncio
import copy
import gc
import heapq
import json
import os
import pickle
import random
import tracemalloc
from collections import defaultdict
from dataclasses import asdict, dataclass
from datetime import date
from typing import Any

import msgspec
import orjson
import pytest
from pydantic import BaseModel

from rollmill_envs.errors import InfrastructureError
from rollmill_envs.grade import Change, Difference
from rollmill_envs.state.diff import differences, row_changes
from rollmill_envs.state.snapshot import BaseState, Snapshot
from rollmill_envs.state.suspending import Suspending

KEYS = "abcde"


def some_value(rng, depth=2):
    shape = rng.random()
    if depth == 0 or shape < 0.3:
        return rng.choice([0, 1, 1.0, True, False, 250, 250.0, None, "x", "y"])
    if shape < 0.5:
        return [some_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return {key: some_value(rng, depth - 1) for key in rng.sample(KEYS, rng.randrange(5))}


def some_state(rng):
    tables = {name: {key: some_value(rng) for key in rng.sample(KEYS, 4)} for name in "abc"}
    return tables | {"d": [some_value(rng) for _ in range(3)], "e": 7}


READS = [
    lambda d, k: d[k],
    lambda d, k: d.get(k),
    lambda d, k: d.setdefault(k, None),
    lambda d, k: dict(d)[k],
    lambda d, k: {**d}[k],
    lambda d, k: d.copy()[k],
    lambda d, k: copy.copy(d)[k],
    lambda d, k: (d | {})[k],
    lambda d, k: ({} | d)[k],
    lambda d, k: dict(d.items())[k],
    lambda d, k: list(d.values())[list(d).index(k)],
    lambda d, k: dict(reversed(d.items()))[k],
    lambda d, k: copy.deepcopy(d)[k],
    lambda d, k: d.pop(k),
]


def write_while_scanning(d, key, value):
    for name, row in d.items():
        if isinstance(row, dict):
            row[key] = copy.deepcopy(value)
        else:
            d[name] = copy.deepcopy(value)


DICT_WRITES = [
    lambda d, k, v: d.__setitem__(k, v),
    lambda d, k, v: d.__setitem__(k, v),
    lambda d, k, v: d.pop(k, None),
    lambda d, k, v: d.__delitem__(k),
    lambda d, k, v: d.setdefault(k, v),
    lambda d, k, v: d.update({k: v}, z=1),
    lambda d, k, v: d.__ior__({k: v}) and None,
    lambda d, k, v: d.popitem(),
    lambda d, k, v: d.__setitem__(k, d.pop(next(iter(d), k))),
    lambda d, k, v: d.__setitem__(k, {name: row for name, row in d[k].items() if name != "a"}),
    lambda d, k, v: d.clear() if k == "a" else None,
    lambda d, k, v: (len(d), bool(d), k in d, list(reversed(d)), sorted(d), d == copy.deepcopy(d), d != v, repr(d)),
    write_while_scanning,
    lambda d, k, v: isinstance(d, Snapshot) or (defaultdict(int, copy.deepcopy(d)) == d) or 1 / 0,
]
LIST_WRITES = [
    lambda items, k, v: items.append(v),
    lambda items, k, v: items.pop(),
    lambda items, k, v: items.insert(0, v),
    lambda items, k, v: items.sort(key=json.dumps),
]


def act(db, seed):
    """Walk to a random place by a random kind of read, write there, and report what came back."""
    rng = random.Random(seed)
    node = db
    for _ in range(rng.choice([0, 1, 1, 1, 2, 2, 2, 3, 3, 4])):
        if not node:
            break
        child = rng.choice(READS)(node, rng.choice(list(node))) if isinstance(node, dict) else rng.choice(node)
        if not isinstance(child, dict | list):
            break
        node = child
    write = rng.choice(DICT_WRITES if isinstance(node, dict) else LIST_WRITES)
    try:
        return json.dumps(write(node, rng.choice(KEYS), some_value(rng)))
    except (LookupError, AttributeError) as error:
        return isinstance(error, LookupError)


def in_order(changes):
    return sorted(msgspec.json.encode(change, order="sorted") for change in changes)


def changes_by_assignment(data, final):
    db = BaseState(data).fork()
    db.clear()
    db.update(final)
    return db.changes()


def test_thousands_of_interleaved_trials_each_match_a_deep_copy():
    rng = random.Random(0)
    for _ in range(int(os.environ.get("ROLLMILL_SNAPSHOT_ROUNDS", 2))):
        data = some_state(rng)
        base = BaseState(data)
        trials = [(base.fork(), copy.deepcopy(data)) for _ in range(1000)]
        for _ in range(4000):
            db, model = rng.choice(trials)
            seed = rng.random()
            assert act(db, seed) == act(model, seed)
            if rng.random() < 0.6:
                db.settle()
        for db, model in trials:
            assert in_order(db.changes()) == in_order(changes_by_assignment(data, model))
            assert json.dumps(db.fork()) == json.dumps(db) == json.dumps(model)
            assert bool(db.changes()) == (json.dumps(model, sort_keys=True) != json.dumps(data, sort_keys=True))
        assert json.dumps(base.fork()) == json.dumps(data)


@pytest.fixture
def base():
    return BaseState({"t": {"a": {"n": 250, "tags": [3, 5], "meta": {"x": [1]}}, "b": {"n": 1}}})


@pytest.mark.parametrize(("key", "value"), [("a", 250.0), ("b", True), ("b", 1.0)])
def test_an_equal_value_of_another_type_is_a_write(base, key, value):
    db = base.fork()
    db["t"][key]["n"] = value
    [change] = db.changes()
    assert type(change.after) is type(db["t"][key]["n"]) is type(value)


@pytest.mark.parametrize(
    "edit",
    [
        lambda log: None,
        lambda log: log[3].update(n=3.0),
        lambda log: log[3].update(n=log[3].pop("n")),
        lambda log: log[3].update(by=log[3].pop("to")),
        lambda log: log[4].update({"to": log[3].pop("to")} | {"n": log[4].pop("n")}),
        lambda log: log[3].update(to=["B"]),
        lambda log: log.__setitem__(3, defaultdict(int, log[3])),
        lambda log: log.append({"to": ["B"]}),
        lambda log: log.append({"B"}),
        list.pop,
        list.reverse,
    ],
)
def test_a_long_list_of_records_keeps_every_edit_and_shares_nothing(edit):
    log = [{"n": n, "to": "A"} for n in range(20)]
    base, start = BaseState({"t": {"row": {"log": log}}}), repr(log)
    db = base.fork()
    for step in (edit, lambda log: log.append({"n": 20})):
        step(log)
        step(db["t"]["row"]["log"])
        db.settle()
        for record in db.fork()["t"]["row"]["log"]:
            for part in [*(record.values() if isinstance(record, dict) else ()), record]:
                getattr(part, "clear", int)()
        assert repr(db["t"]["row"]["log"]) == repr(log)
    assert repr(base.fork()["t"]["row"]["log"]) == start


def test_a_new_key_order_is_kept_but_is_no_change(base):
    db = base.fork()
    db["t"]["a"]["n"] = db["t"]["a"].pop("n")
    assert [list(after) for *_, after in db.changed_rows()] == [["tags", "meta", "n"]]
    assert db.changes() == []


def test_rows_are_aliased_within_a_call_and_take_heapq(base):
    db = base.fork()
    scanned = next(iter(db["t"].values()))
    assert scanned is db["t"]["a"]
    heapq.heappush(scanned["tags"], 1)
    db["t"]["b"]["tags"] = scanned["tags"]
    db["t"]["b"]["tags"].append(9)
    db.settle()
    assert db["t"]["a"]["tags"] == db["t"]["b"]["tags"] == [1, 5, 3, 9]
    assert base.fork()["t"]["a"]["tags"] == [3, 5]


def test_copies_and_pickles_are_plain(base):
    db = base.fork()
    list(db["t"].values())
    for clone in (copy.deepcopy(db), pickle.loads(pickle.dumps(db))):
        assert {type(clone), type(clone["t"]), type(clone["t"]["a"]), type(clone["t"]["a"]["meta"])} == {dict}


def test_code_that_goes_around_dict_methods_cannot_reach_the_base(base):
    class Row(BaseModel):
        meta: Any

    db = base.fork()
    row = next(iter(db["t"].values()))
    with pytest.raises(InfrastructureError):
        dict.__getitem__(row, "meta")["x"].append(2)
    with pytest.raises(InfrastructureError):
        dict(base.fork()["t"].shared_items())["a"]["n"] = 0
    assert orjson.loads(orjson.dumps(db["t"])) == db["t"]
    with pytest.raises(TypeError):
        orjson.dumps(BaseState({"t": dict.fromkeys(map(str, range(5000)))}).fork()["t"])
    assert orjson.loads(orjson.dumps(row)) == row
    assert Row.model_validate(row).meta == {"x": [1]}


def test_what_a_tool_stores_is_cut_off_from_its_source(base):
    template = {"tags": []}
    db = base.fork()
    db["t"]["c"] = template
    db.settle()
    db["t"]["c"]["tags"].append(1)
    template["late"] = True
    assert template["tags"] == []
    assert db["t"]["c"] == {"tags": [1]}


@dataclass
class Account:
    balance: int
    log: list


def test_a_scanned_row_survives_asdict(base):
    db = base.fork()
    db["t"]["c"] = asdict(Account(0, list(db["t"].values())))
    db["t"]["c"]["log"][0]["meta"]["x"].append(2)
    db.settle()
    assert (db["t"]["c"]["log"][0]["meta"], db["t"]["a"]["meta"]) == ({"x": [1, 2]}, {"x": [1]})


def test_other_objects_are_copied_and_compared_too():
    base = BaseState({"t": {"a": Account(1, []), "b": {"seen": {1}, "day": date(2030, 1, 1)}}, "by": defaultdict(list)})
    db = base.fork()
    assert len([row for row in db["t"].values()]) == 2  # noqa: C416
    assert db.changes() == []
    for row in db["t"].values():
        row.log.append("x") if isinstance(row, Account) else row["seen"].add(2)
    db["by"]["k"].append(1)
    assert [(c.table, c.key, c.field, c.after) for c in db.changes()] == [
        ("t", "a", "log", ["x"]),
        ("t", "b", "seen", [1, 2]),
        ("by", "k", "", [1]),
    ]
    assert base.fork()["t"] == {"a": Account(1, []), "b": {"seen": {1}, "day": date(2030, 1, 1)}}


def retained(work):
    tracemalloc.start()
    try:
        kept = work()
        return tracemalloc.get_traced_memory()[0], kept
    finally:
        tracemalloc.stop()


def test_a_trial_pays_only_for_what_it_writes():
    base = BaseState({"t": {str(i): {"n": i, "items": [{"sku": i}]} for i in range(5000)}})

    def scan_and_write():
        db = base.patched({"t": {"1": {"n": -1}, "new": {"n": 0, "items": [{"sku": 0}]}}}).fork()
        assert sum(row["items"][0]["sku"] for row in db["t"].values()) == sum(range(5000))
        db["t"]["7"]["n"] = 0
        db.settle()
        gc.collect()
        return db

    size, db = retained(scan_and_write)
    assert size < 8000
    assert (len(db["t"]), db["t"]["1"]["n"], next(reversed(db["t"]))) == (5001, -1, "new")
    assert db.changes() == [Change("t", "7", "n", "changed", 7, 0)]


def test_a_patch_merges_and_leaves_the_base_alone(base):
    db = base.patched({"t": {"a": {"meta": {"y": None}}, "c": {"n": 3}}, "today": "Monday"}).fork()
    assert db["t"]["a"] == {"n": 250, "tags": [3, 5], "meta": {"x": [1], "y": None}}
    assert (list(db["t"]), db["today"], db.changes()) == (["a", "b", "c"], "Monday", [])
    assert list(base.fork()["t"]) == ["a", "b"]


def test_differences_name_the_row_and_field():
    start = {"status": "paid", "note": "", "total": 5}
    expected = row_changes("t", "a", start, start | {"status": "void", "total": 0}) + row_changes(
        "t", "b", None, {"n": 1}
    )
    actual = row_changes("t", "a", start, start | {"status": "sent", "note": "hi"}) + row_changes(
        "t", "b", None, {"n": 2}
    )
    assert differences(expected, expected) == []
    assert differences(expected, actual) == [
        Difference("t", "a", "status", "wrong_value", "void", "sent"),
        Difference("t", "a", "total", "missing_effect", 0, 5),
        Difference("t", "b", "n", "wrong_value", 1, 2),
        Difference("t", "a", "note", "extra_effect", "", "hi"),
    ]


async def test_a_waiting_tool_holds_no_copy_of_a_tables_index():
    rows = {str(number): {"n": number} for number in range(1000)}
    go = asyncio.Event()

    async def tool(db):
        table = db["t"]
        table["7"]["n"] = -1
        await go.wait()
        return defaultdict(dict, rows | {"7": {"n": -1}}) == table

    db = BaseState({"t": rows}).fork()

    async def call():
        return await Suspending(tool(db), db)

    calling = asyncio.create_task(call())
    await asyncio.sleep(0)
    assert [dict.__len__(table) for table in db.tables_in_use()] == [1]
    go.set()
    assert await calling
