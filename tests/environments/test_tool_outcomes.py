"""What a tool returns or raises, and what becomes of it."""

import asyncio
import errno
import importlib
import json
import math
import sqlite3
import subprocess
import threading
from collections import UserDict
from dataclasses import dataclass
from decimal import Decimal
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from pydantic import BaseModel

from rollmill import InfrastructureError, Suite, Task, ToolError, call
from rollmill_envs.running.failures import is_outage
from tests.support.episodes import play


async def outcome(work, **arguments):
    def tool(db, text: str = "", n: int = 0):
        return work(text) if text else work()

    suite = Suite("s", tools=[tool], tasks=[Task("t", "Go.", solution=[])])
    return (await play(suite, [call("tool", **arguments)]))[0][0]


def rows(query):
    connection = sqlite3.connect(":memory:")
    connection.row_factory = sqlite3.Row
    return connection.execute(query)


@dataclass
class Holder:
    content: object


class Slotted:
    __slots__ = ("a",)

    def __init__(self):
        self.a = Decimal("1.50")


@pytest.mark.parametrize(
    ("make", "wanted"),
    [
        (lambda: np.arange(2000).reshape(2, -1).T, [[n, n + 1000] for n in range(1000)]),
        (lambda: {np.int64(1): np.float32(0.5), (1, 2): np.True_}, {"1": 0.5, "[1,2]": True}),
        (lambda: np.array(["2030-01-02"], "datetime64[ns]"), ["2030-01-02T00:00:00.000000000"]),
        (lambda: pa.table({"a": [1, 2]}), [{"a": 1}, {"a": 2}]),
        (lambda: rows("select 1 a, 2 b"), [{"a": 1, "b": 2}]),
        (lambda: rows("select 1 a, 2 a").fetchone(), [1, 2]),
        (lambda: (n for n in (1, 10**30, "\udc80")), [1, 10**30, "\udc80"]),
        (lambda: [Holder(np.arange(2)), 10**30], [{"content": [0, 1]}, 10**30]),
        (lambda: SimpleNamespace(a=Slotted(), b=UserDict(c=range(2))), {"a": {"a": "1.50"}, "b": {"c": [0, 1]}}),
    ],
)
async def test_a_result_arrives_whole(make, wanted):
    assert json.loads((await outcome(make)).text) == wanted


async def test_a_data_frame_arrives_with_its_cells_and_its_index():
    pd = pytest.importorskip("pandas", reason="needs pandas")
    frame = pd.DataFrame({"n": [1, 2], "on": pd.to_datetime(["2030-01-02", None])})
    cells = [{"n": 1, "on": "2030-01-02T00:00:00"}, {"n": 2, "on": None}]
    results = [frame, frame.set_index("n"), frame[1:], frame["n"], frame[["n", "n"]], frame.dtypes[:1]]
    assert json.loads((await outcome(lambda: results)).text) == [
        *(cells, cells, [{"index": 1} | cells[1]]),
        *({"0": 1, "1": 2}, [["n", "n"], [1, 1], [2, 2]], {"n": "int64"}),
    ]


def circular():
    (result := []).append(result)
    return result


@pytest.mark.parametrize("make", [object, threading.Lock, lambda: {"f": len}, lambda: [Holder(object())], circular])
async def test_a_result_that_cannot_arrive_whole_is_an_error(make):
    with pytest.raises(InfrastructureError, match="cannot be written whole"):
        await outcome(make)


async def test_a_lazy_result_fails_as_its_tool_would():
    def lines():
        yield 1
        raise ToolError("no more")

    seen = await outcome(lines)
    assert (seen.text, seen.error) == ("no more", True)


def typo():
    return amuont  # noqa: F821


def missing_package():
    import not_installed  # noqa: F401


def raising(error, during=None):
    def work():
        error.__context__ = during
        raise error

    return work


@pytest.mark.parametrize(
    "work",
    [
        typo,
        missing_package,
        lambda: json.lods("1"),
        raising(OSError(errno.ENOMEM, "no memory")),
        raising(subprocess.TimeoutExpired("sleep", 1)),
        raising(RuntimeError("down"), during=ConnectionRefusedError()),
        raising(ValueError("failed"), during=ExceptionGroup("all", [NameError("x")])),
    ],
)
async def test_a_failure_that_no_argument_could_cause_is_an_error(work):
    with pytest.raises(InfrastructureError, match="The tool tool failed"):
        await outcome(work)


async def test_a_locked_database_is_an_error(tmp_path):
    holder = sqlite3.connect(tmp_path / "db")
    holder.execute("begin exclusive")
    with pytest.raises(InfrastructureError, match="locked"):
        await outcome(lambda: sqlite3.connect(tmp_path / "db", timeout=0).execute("create table t(a)"))
    holder.close()


def test_a_typo_is_no_outage():
    assert not is_outage(NameError("x"))


def finds_nothing(text):
    if text == "known":
        found = 1
    return found


class Count(BaseModel):
    n: int


@pytest.mark.parametrize(
    ("work", "arguments", "exception"),
    [
        (eval, {"text": "2 * pi"}, "NameError"),
        (importlib.import_module, {"text": "not_installed"}, "ModuleNotFoundError"),
        (rows, {"text": "selec 1"}, "OperationalError"),
        (finds_nothing, {"text": "other"}, "UnboundLocalError"),
        (Count, {}, "ValidationError"),
        (raising(ToolError("try later"), during=TimeoutError()), {}, None),
        (list, {"n": "many"}, None),
    ],
)
async def test_other_failures_are_shown_and_the_unexpected_ones_named(work, arguments, exception):
    seen = await outcome(work, **arguments)
    assert (seen.error, seen.exception) == (True, exception)


async def save():
    pass


def forgets_to_await():
    save()


async def forgets_to_await_later():
    await asyncio.sleep(0)
    save()


@pytest.mark.parametrize("work", [forgets_to_await, forgets_to_await_later])
async def test_a_forgotten_await_in_a_tool_is_an_error(work):
    with pytest.raises(InfrastructureError, match="called save and never awaited it"):
        await outcome(work)


async def test_a_name_that_the_model_got_wrong_is_its_own_mistake():
    assert (await outcome(lambda text: getattr(math, text), text="average")).exception == "AttributeError"
    assert (await outcome(lambda text: eval(text.lower()), text="SQRT(4)")).exception == "NameError"


async def test_private_attributes_never_reach_the_model():
    class Puzzle:
        def __init__(self):
            self._answer = 42

    with pytest.raises(InfrastructureError, match="Puzzle"):
        await outcome(Puzzle)
    Puzzle.__str__ = lambda self: "a puzzle"
    assert (await outcome(Puzzle)).text == '"a puzzle"'
