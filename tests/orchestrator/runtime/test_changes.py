"""What a resume makes of an edit: a replay decides, and the report follows the sweep."""

import json
import shlex
import shutil

import pytest

from rollmill import InputError
from tests.support.command import cli_here
from tests.support.counter import cli, serving
from tests.support.function_model import FunctionModel, rows, run, sweep_on, turn, write

FILES = {
    "suite.py": '''
import functools, json, os, re, tempfile
from enum import Enum
from pathlib import Path
from pydantic import BaseModel, field_validator
import rates
from rollmill import Suite, Task, ToolError, call, check

HERE = Path(__file__).parent
SCRATCH = tempfile.gettempdir() + str(os.getpid())
LOW, HIGH = 1, 50
PATTERN = re.compile("[a-z]+")
UNUSED = 1

class Size(Enum):
    SMALL = 4

class Item(BaseModel):
    n: int

    @field_validator("n")
    @classmethod
    def positive(cls, n):
        assert n > 0
        return n

class Meter:
    step = 3
    def tick(self, n):
        return n + self.step

@functools.cache
def rounded(amount):
    return round(amount, 2)

def charge(db, item: Item, key: str = "a"):
    """Charge."""
    from late import bonus
    if not LOW <= item.n <= HIGH or not PATTERN.fullmatch(key):
        raise ToolError("Out of range.")
    db["t"][key]["due"] = rounded(Meter().tick(item.n) * rates.tax() + bonus() + Size.SMALL.value)
    return f"Due: {db['t'][key]['due']} {json.loads((HERE / 'unit.json').read_text())}"

def right(db, task, reply):
    """The reply has the answer."""
    return task.answer in reply and (HERE / "answers.txt").read_text() in reply

tasks = [
    Task("one", "Charge a.", answer="Done", checks=[check("low", lambda db: db["t"]["a"]["due"] < 100), right]),
    Task("two", "Charge a again.", says=["Done"], solution=[call("charge", item={"n": 5})]),
]
suite = Suite("s", system="Be exact.", state={"t": {"a": {"due": 0}, "b": {"due": 7}}}, tools=[charge], tasks=tasks)
''',
    "rates.py": "RATE = 1.2345\ndef tax():\n    return RATE\n",
    "late.py": "def bonus():\n    return 31\n",
    "agent.py": """
async def agent(trial, hint: str = "Be quick."):
    messages = [*trial.messages, {"role": "user", "content": hint}]
    while (reply := await trial.model.chat(messages, tools=trial.tools)).get("tool_calls"):
        messages += [reply, await trial.call(reply["tool_calls"][0])]
    return reply["content"]
""",
    "unit.json": '"USD"',
    "answers.txt": "now",
}
MATTER = [
    ("LOW, HIGH = 1,", "LOW, HIGH = 6,"),
    ("item.n <= HIGH", "item.n >= HIGH"),
    ("item: Item, key", "item: Item, note: str = '', key"),
    ("        return n\n", "        return n + 1\n"),
    ('answer="Done"', 'answer="Finished"'),
    ('"[a-z]+"', '"[b-z]+"'),
    ("SMALL = 4", "SMALL = 5"),
    ("step = 3", "step = 2"),
    ("n + self.step", "n - self.step"),
    ("round(amount, 2)", "round(amount, 1)"),
    ("RATE = 1.2345", "RATE = 1.3"),
    ("return 31", "return 32"),
    ('"USD"', '"EUR"'),
    ("now", "later"),
    ("< 100", "< 10"),
    ('says=["Done"]', 'says=["Gone"]'),
    ('{"n": 5})]', '{"n": 6})]'),
    ('"""Charge."""', '"""Bill."""'),
    ("Be exact.", "Be kind."),
    ("Charge a again.", "Charge it again."),
    ('key: str = "a"', 'key: str = "b"'),
    ("Be quick.", "Be slow."),
    ("tools=trial.tools)", "tools=trial.tools, temperature=0.3)"),
    ('return reply["content"]', 'return reply["content"].upper()'),
]
HARMLESS = [
    ("UNUSED = 1", "UNUSED = 2"),
    ("UNUSED = 1", "UNUSED = 1  # for later\n\n"),
    ("UNUSED = 1", "import logging"),
    ("UNUSED = 1", "def spare():\n    return 1"),
    ("UNUSED = 1", "KEY = os.urandom(8).hex()"),
    ("HIGH = 1, 50", "HIGH = 1, 60"),
    ("LOW <= item.n <= HIGH", "item.n in range(LOW, HIGH + 1)"),
    ("rounded", "to_cents"),
    ("Meter", "Counter"),
    ("@functools.cache\n", ""),
    ("def tax():", "def tax() -> float:"),
    ("return 31", "return 30 + 1"),
    ("Out of range.", "That is out of range."),
    ("The reply has the answer.", "Whether it is right."),
    ("    from late import bonus\n", "    from late import bonus\n    print(key)\n"),
    ('"b": {"due": 7}', '"b": {"due": 8}'),
    ('"USD"', ' "USD"\n'),
    ("tasks = [\n", 'tasks = [\n    Task("new", "Hi.", says=["Done"]),\n'),
    ('answer="Done",', 'answer="Done", domain="billing",'),
    ('check("low"', 'check("cheap"'),
    ("SCRATCH = ", "OTHER = "),
    ("hint", "advice"),
    ('hint: str = "Be quick."', 'hint: str = "Be quick.", spare: int = 1'),
]


def charging(body):
    return "Done now." if turn(body) else [("charge", {"item": {"n": 5}})]


@pytest.fixture(scope="module")
def model():
    with serving(FunctionModel(charging)) as served:
        yield served


def project(folder, model, old="", new="", **keys):
    assert any(old in text for text in FILES.values())
    folder.mkdir(exist_ok=True)
    for name, text in FILES.items():
        (folder / name).write_text(
            text.replace(old, new) if old and (name[-3:] == ".py") != (old in ("now", '"USD"')) else text
        )
    return sweep_on(model, "./suite.py", agent={"strategy": "./agent.py"}, directory=str(folder), **keys)


@pytest.fixture(scope="module")
def stored(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("first")
    assert [row["passed"] for row in rows(run(project(folder, model), folder / "run"))] == [True, True]
    return folder / "run"


@pytest.fixture
def out(stored, tmp_path):
    return shutil.copytree(stored, tmp_path / "run")


@pytest.mark.parametrize(("old", "new"), MATTER)
def test_an_edit_that_matters_is_refused_and_leaves_the_run_alone(tmp_path, model, out, steady, old, new):
    before, calls = (out / "run.json").read_bytes(), len(model.requests)
    with pytest.raises(InputError, match=r"differs in (?s:.*)--reuse"):
        run(project(tmp_path / "edited", model, old, new, repeats=2), out, accept_changes=True)
    assert ((out / "run.json").read_bytes(), len(model.requests)) == (before, calls)


@pytest.mark.parametrize(("old", "new"), HARMLESS)
def test_a_harmless_edit_is_accepted_and_nothing_runs_twice(tmp_path, model, out, old, new):
    calls = len(model.requests)
    result = run(project(tmp_path / "edited", model, old, new, repeats=2), out)
    (arm,) = result.report().arms
    assert result.complete and arm.pass_rate == 1 and len(model.requests) - calls == 2 * (arm.scored - 2)
    assert len({row["trial_id"] for row in rows(result)}) == arm.scored


def test_the_refusal_shows_the_difference_and_a_command_that_works(tmp_path, model, out):
    (tmp_path / "sweep.json").write_text(json.dumps(project(tmp_path / "edited", model, '"USD"', '"EUR"')))
    refused = cli("run", "sweep.json", "--out", "run", cwd=tmp_path)
    assert refused.returncode == 2 and "USD' and is now 'Due: 44.88 EUR'" in refused.stderr, refused.stderr
    calls = len(model.requests)
    reused = cli_here(*shlex.split(refused.stderr.splitlines()[-1])[1:], cwd=tmp_path)
    assert (reused.returncode, len(model.requests) - calls) == (0, 2), reused.stderr
    assert "run-2-fresh" in reused.stdout
    assert cli_here("run", "run-2", "--out", "run-2-fresh", cwd=tmp_path).returncode == 0
    assert len(model.requests) - calls == 6


LOOKS = """
import os, time, uuid
from rollmill import Suite, Task
def charge(db, item: dict):
    return {result}
suite = Suite("s", tools=[charge], tasks=[Task("t", "Go.", says=["Done"])], {options})
"""


@pytest.mark.parametrize(
    "suite",
    [
        {"result": "'x' * 500 + uuid.uuid4().hex", "options": ""},
        {"result": "os.getpid()", "options": ""},
        {"result": "1", "options": "replayable=False"},
    ],
)
def test_a_suite_that_no_replay_can_check_resumes_unchanged_or_with_leave(tmp_path, model, suite):
    (tmp_path / "sweep.json").write_text(
        json.dumps(sweep_on(model, file := write(tmp_path, suite=LOOKS.format(**suite))))
    )
    assert cli_here("run", "sweep.json", "--out", "run", cwd=tmp_path).returncode == 0
    assert cli("resume", "run", "--set", "repeats=2", cwd=tmp_path).returncode == 0
    with open(file, "a") as source:
        source.write("EDITED = True\n")
    refused = cli("resume", "run", "--set", "repeats=3", cwd=tmp_path)
    assert (refused.returncode, "--accept-changes" in refused.stderr) == (2, True)
    accepted = cli("resume", "run", "--set", "repeats=3", "--accept-changes", cwd=tmp_path)
    assert (accepted.returncode, "--accept-changes after the code of suite s" in " ".join(accepted.stdout.split())) == (
        0,
        True,
    )


LABELLED = """
from rollmill import Suite, Task
suite = Suite("s", tasks=[Task(f"t{{n}}", "Go.", says=["{word}"], {labels}) for n in range(6)])
"""


def test_labels_follow_the_sweep_and_what_it_drops_comes_back_unpaid(tmp_path):
    def sweep(labels="", limit=None, **keys):
        suite = write(tmp_path / str(len(list(tmp_path.iterdir()))), suite=LABELLED.format(labels=labels, word="Done"))
        return sweep_on(model, {"use": suite, "limit": limit}, **keys)

    with serving(FunctionModel(lambda body: "Done.")) as model:
        out = tmp_path / "run"
        run(sweep("domain='old'", matrix={"agent.temperature": [0, 1]}, repeats=2), out)
        fewer = run(sweep("domain='new', group=str(n % 2)", 4, matrix={"agent.temperature": {"hot": 1}}), out)
        (arm,) = fewer.report(by="domain").arms
        assert (arm.arm, arm.slice, arm.scored, arm.samples) == ("temperature=hot", "new", 4, 2)
        assert fewer.complete and fewer.trials.count_rows() == 24
        again = run(sweep(matrix={"agent.temperature": [0, 1]}, repeats=2), out)
    assert [(arm.scored, arm.samples) for arm in again.report().arms] == [(12, 6), (12, 6)]
    assert len(model.requests) == 24


def test_a_task_that_changed_while_it_was_dropped_is_checked_when_it_comes_back(tmp_path, steady):
    def sweep(name, word, limit):
        text = LABELLED.format(labels="grade=lambda db, task: task.id != WORD", word="Done") + f"WORD = {word!r}"
        return sweep_on(model, {"use": write(tmp_path / name, suite=text), "limit": limit})

    with serving(FunctionModel(lambda body: "Done.")) as model:
        run(sweep("a", "", None), tmp_path / "run")
        assert run(sweep("b", "t5", 3), tmp_path / "run").complete
        with pytest.raises(InputError, match=r"task 't5'.*the verdict"):
            run(sweep("c", "t5", None), tmp_path / "run")


def test_a_trial_keeps_its_id_and_its_record_through_an_accepted_change(tmp_path, model):
    broken = 'tools=[charge], grade=lambda db: 1 / (os.environ.get("FIXED") == "yes" or ONE),'
    texts = [FILES["suite.py"].replace("tools=[charge],", broken) + f"ONE = {one}" for one in (0, 1)]
    for name, text in zip("ab", texts, strict=True):
        sweep = project(tmp_path / name, model)
        (tmp_path / name / "suite.py").write_text(text)
        calls = len(model.requests)
        result = run(sweep, tmp_path / "run")
    assert result.complete and len(model.requests) == calls
    assert [row["trial_id"] for row in rows(result)] == [row["trial_id"] for row in rows(result, "errors")]


@pytest.mark.parametrize("tasks", ["[Task('t', f'{os.getpid()}', says='x')]", "GeneratedTasks(['t'], make)"])
def test_a_worker_that_builds_other_tasks_refuses_the_sweep(tmp_path, model, tasks):
    source = "import os\nfrom rollmill import *\ndef make(id): return Task(id, f'{os.getpid()}', says='x')\n"
    suite, calls = write(tmp_path, suite=f"{source}suite = Suite('s', tasks={tasks})"), len(model.requests)
    with pytest.raises(InputError, match="on a worker"):
        run(sweep_on(model, suite, run={"workers": 1}), tmp_path / "run")
    assert len(model.requests) == calls
