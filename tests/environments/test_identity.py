import json
import os
import subprocess
import sys

import pytest

from rollmill import call
from rollmill_envs.identity.fingerprint import Fingerprinter
from rollmill_envs.state.values import freeze
from rollmill_tasks.loader import load_suite, resolve_ref
from tests.support.episodes import play

FILES = {
    "suite.py": '''
import functools, itertools, logging, re
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple
from pydantic import BaseModel
from pathlib import Path
import rates
from rollmill import Suite, Task, call, check

HERE = Path(__file__).parent
FEE = 2
KINDS = {"x", "y", "z"}
PATTERN = re.compile("a+")
log = logging.getLogger(__name__)
calls, seen, tally, ticket = 0, [], {"n": 0}, itertools.count()

@dataclass
class Meter:
    step: int
    total: int = 0
    marks: list = field(default_factory=list)
    def tick(self):
        self.total += self.step

meter = Meter(11)

class Ledger(list):
    def add(self, key):
        super().append(key.upper())

ledger = Ledger()

class Size(Enum):
    SMALL = 4

class Pair(NamedTuple):
    left: int = 6

class Note(BaseModel):
    text: str = "memo"

def label(key):
    squares = {n: n * FEE for n in range(Size.SMALL.value) if n}
    return f"{key!r:>{Pair().left}} {Note().text} {squares}"

first, second = (lambda: 41), (lambda: 43)

@functools.cache
def rounded(amount):
    return round(amount, 2) if amount >= 0 else -rounded(-amount)

def charge(db, key: str):
    """Charge."""
    global calls
    from late import bonus
    calls += 1
    seen.append(key)
    tally["n"] += 1
    tally[key if key else "none"] = next(ticket)
    rates.USES[key] = 1
    meter.tick()
    ledger.add(label(key) * (first() < second()))
    log.debug("%s %s %s", HERE, key in KINDS or key in {"p", "q"}, PATTERN)
    db["t"][key]["due"] = rounded(FEE * rates.tax() + bonus())

def limit():
    return 100 + 0 * len(seen)

low = check("low", lambda db: db["t"]["a"]["due"] < limit())
tasks = [
    Task("one", "Charge a.", solution=[call("charge", key="a")], checks=[low]),
]
suite = Suite("s", system="Be exact.", state={"t": {"a": {"due": 0}}}, tools=[charge], tasks=tasks)
''',
    "rates.py": "RATE = 1.2\nUNUSED = 5\nUSES = {}\ndef tax():\n    return RATE\n",
    "late.py": "def bonus():\n    return 31\n",
}


def load(folder, old="", new=""):
    assert any(old in text for text in FILES.values())
    folder.mkdir()
    for name, text in FILES.items():
        (folder / name).write_text(text.replace(old, new) if old else text)
    return load_suite(resolve_ref("suite.py", {}, folder))


def digests(suite):
    return {**suite.identity(), **{f"task.{name}": value for name, value in suite.task_identity("one").items()}}


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("FEE = 2", "FEE = 3", {"tools"}),
        ("FEE = 2", "FEE = 2.0", {"tools"}),
        ("round(amount, 2)", "round(amount, 1)", {"tools"}),
        ("RATE = 1.2", "RATE = 1.3", {"tools"}),
        ("return 31", "return 32", {"tools"}),
        ("Meter(11)", "Meter(12)", {"tools"}),
        ("+= self.step", "-= self.step", {"tools"}),
        ("key.upper()", "key.lower()", {"tools"}),
        ("SMALL = 4", "SMALL = 5", {"tools"}),
        ("int = 6", "int = 7", {"tools"}),
        ('"memo"', '"note"', {"tools"}),
        ("=list)", "=dict)", {"tools"}),
        ("(lambda: 41), (lambda: 43)", "(lambda: 43), (lambda: 41)", {"tools"}),
        ("key!r:>", "key!r:<", {"tools"}),
        ('"a+"', '"b+"', {"tools"}),
        ('"z"}', '"w"}', {"tools"}),
        ('"""Charge."""', '"""Bill."""', {"tool_schemas"}),
        ("return 100", "return 99", {"task.grader"}),
        ("< limit()", "<= limit()", {"task.grader"}),
        ('key="a"', 'key="b"', {"task.grader"}),
        ('"due": 0', '"due": 1', {"state"}),
        ("Be exact.", "Be kind.", {"system"}),
        ("Charge a.", "Charge it.", {"task.prompt"}),
        ("", "", set()),
        ("UNUSED = 5", "UNUSED = 6", set()),
        ("    calls += 1\n", "\n    # Count it.\n    calls += 1\n\n", set()),
        ("tasks = [\n", 'tasks = [\n    Task("new", "Hi.", grade=lambda db: FEE),\n', set()),
    ],
)
def test_only_the_named_digest_changes(tmp_path, old, new, changed):
    before = digests(load(tmp_path / "first"))
    after = digests(load(tmp_path / "moved", old, new))
    assert {name for name in before if before[name] != after[name]} == changed


async def test_running_trials_changes_nothing(tmp_path):
    before = digests(load(tmp_path / "idle"))
    suite = load(tmp_path / "used")
    assert (await play(suite, [call("charge", key="a")]))[1].passed
    assert digests(suite) == before


@pytest.mark.parametrize("python", [sys.executable, os.environ.get("ROLLMILL_OTHER_PYTHON")])
def test_another_process_and_hash_seed_agree(tmp_path, python):
    if not python:
        pytest.skip("Set ROLLMILL_OTHER_PYTHON to another version of Python that can import rollmill.")
    expected = digests(load(tmp_path / "s"))
    script = (
        "import json; from rollmill_tasks.loader import *; s = load_suite(resolve_ref('suite.py', {}));"
        "print(json.dumps([*s.identity().values(), *s.task_identity('one').values()]))"
    )
    env = os.environ | {"PYTHONHASHSEED": "12345"}
    output = subprocess.check_output([python, "-c", script], cwd=tmp_path / "s", env=env)
    assert json.loads(output) == list(expected.values())


def test_functions_without_a_source_file():
    notebook = {"__name__": "__main__"}
    exec(
        "from rollmill import Suite, Task\n"
        "def helper(): return 1\n"
        "def above(n): return lambda db: db['n'] > n + helper()\n"
        "def make(n): return Suite('s', tasks=[Task('one', 'Go.', grade=above(n))])\n"
        "suite = make(1)",
        notebook,
    )
    first = digests(notebook["suite"])
    assert first == digests(notebook["make"](1)) != digests(notebook["make"](2))
    exec("def helper(): return 2", notebook)
    assert digests(notebook["suite"]) != first


def test_code_that_runs_counts_rather_than_a_file_edited_since(tmp_path):
    expected = digests(load(tmp_path / "edited first", "return 100", "return 98"))
    suite = load(tmp_path / "s", "return 100", "return 97")
    (tmp_path / "s" / "suite.py").write_text(FILES["suite.py"].replace("return 100", "return 98"))
    assert digests(suite)["task.grader"] != expected["task.grader"]


def test_frozen_state_has_the_digest_of_its_plain_data():
    rows = {"é": {"n": 1, "tags": ["a", 1.0], "lines": [{"sku": "'🦜"}, []]}, 2: {}, "odd": {(1, 2): {"set": {1, 2}}}}
    assert Fingerprinter([])(freeze(rows)) == Fingerprinter([])(rows)
    assert Fingerprinter([])(freeze(rows | {2: {"n": None}})) != Fingerprinter([])(rows)
