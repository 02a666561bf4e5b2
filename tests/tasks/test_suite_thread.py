"""What a suite's file makes or sets at import holds for its calls."""

import asyncio
import decimal
import signal
import subprocess
import sys
import threading

import pytest

from rollmill import call
from rollmill_envs.blocking.suite_thread import suite_thread
from rollmill_envs.errors import InfrastructureError, InputError
from rollmill_envs.protocol import Ending, TrialContext
from rollmill_tasks.loader import load_suite, resolve_ref
from tests.support.episodes import play

HEAD = """
import asyncio, contextvars, decimal, signal, sqlite3, threading
from rollmill import *
TASKS = [Task("t", "Go.", solution=[])]
"""
BOUND = """
connection, local, release = sqlite3.connect(":memory:"), threading.local(), threading.Event()
local.value = "set"
def query(db): return connection.execute("select 7")
def read(db): return getattr(local, "value", "unset")
def block(db): release.wait()
async def query_async(db): return query(db)
async def read_async(db): return local.value
suite = Suite("s", tools=[query, read, block, query_async, read_async], tasks=TASKS)
suite.release = release
"""


def load(folder, text, name="suite.py", use=None):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(HEAD + text)
    return load_suite(resolve_ref(use or name, {}, folder))


async def results(suite, *names, **context):
    seen, _ = await play(suite, map(call, names), **context)
    return [observation.text for observation in seen]


@pytest.mark.parametrize("use", ["bound_objects.py", "bound_objects"])
async def test_thread_bound_objects_serve_plain_tools_and_are_an_error_elsewhere(tmp_path, use):
    suite = load(tmp_path, BOUND, "bound_objects.py", use)
    assert await results(suite, "query", "read") == ["[[7]]", "set"]
    for name, parallel in [("query", True), ("query_async", False), ("read_async", False)]:
        with pytest.raises(InfrastructureError, match="belongs to another thread"):
            await results(suite, name, parallel_tools=parallel)


def test_while_the_suite_thread_is_stuck_a_connection_is_an_error_and_then_works_again(tmp_path):
    # In a new process, where no substitute has started before the import.
    script = f"""
from tests.tasks.test_suite_thread import *
from pathlib import Path
async def main():
    suite = load(Path({str(tmp_path)!r}), BOUND)
    with pytest.raises(InfrastructureError, match="block blocked"):
        await results(suite, "block", block_timeout=0.05)
    assert await results(suite, "read") == ["set"]
    with pytest.raises(InfrastructureError, match="stuck"):
        await results(suite, "query")
    suite.release.set()
    while await asyncio.gather(results(suite, "query"), return_exceptions=True) != [["[[7]]"]]:
        pass
asyncio.run(main())
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


@pytest.mark.parametrize("kind", ["def", "async def"])
async def test_every_call_starts_with_the_context_of_the_import(tmp_path, kind):
    text = f"""
mode = contextvars.ContextVar("mode")
{kind} tool(db):
    seen = f"{{decimal.getcontext().prec}} {{mode.get()}}"
    decimal.getcontext().prec = 3
    mode.set("changed")
    return seen
{kind} grade(db): return (decimal.getcontext().prec, mode.get()) == (9, "strict")
suite = Suite("s", tools=[tool], tasks=[Task("t", "Go.", grade=grade)])
decimal.getcontext().prec = 9
mode.set("strict")
"""
    suite = load(tmp_path, text)
    for seen, grade in await asyncio.gather(*(play(suite, [call("tool")] * 2) for _ in range(3))):
        assert [observation.text for observation in seen] == ["9 strict"] * 2 and grade.passed


@pytest.mark.parametrize("kind", ["def", "async def"])
async def test_a_suite_that_sets_no_decimal_context_gets_the_default_not_its_callers(tmp_path, kind):
    with decimal.localcontext(prec=5):
        text = f"{kind} digits(db): return decimal.getcontext().prec\nsuite = Suite('s', tools=[digits], tasks=TASKS)"
        assert await results(load(tmp_path, text), "digits") == ["28"]


async def test_a_context_comes_from_shared_modules_but_not_from_later_files_or_other_folders(tmp_path):
    text = "def digits(db): return decimal.getcontext().prec\n"
    text += "def suite(): return Suite('s', tools=[digits], tasks=TASKS)\n"
    (tmp_path / "money.py").write_text("import decimal\ndecimal.getcontext().prec = 9")
    ends = {"a.py": "import money", "b.py": "import money", "c.py": "decimal.getcontext().prec = 5"}
    for name, end in ends.items():
        (tmp_path / name).write_text(HEAD + text + end)
    refs = [resolve_ref(name, {}, tmp_path) for name in ends]
    suites = [*map(load_suite, refs), load(tmp_path / "other", text)]
    assert [await results(suite, "digits") for suite in suites] == [["9"], ["9"], ["5"], ["28"]]


async def test_a_factory_and_its_generated_tasks_run_on_the_suite_thread(tmp_path):
    text = """
def suite():
    connection = sqlite3.connect(":memory:")
    decimal.getcontext().prec = 2
    def make(id):
        (number,) = connection.execute("select ?", [int(id)]).fetchone()
        return Task(id, "Go.", says=[str(decimal.Decimal(number) / 3)])
    return Suite("s", tasks=GeneratedTasks(["1", "2"], make))
"""
    suite = load(tmp_path, text)
    assert suite.describe("1").answer == "0.33."
    release = threading.Event()
    busy = asyncio.ensure_future(asyncio.to_thread(suite_thread.run, release.wait))
    opening = asyncio.ensure_future(suite.open_async("2", TrialContext(0)))
    await asyncio.sleep(0.1)  # The loop is free meanwhile.
    release.set()
    await busy
    assert (await (await opening).grade(Ending("finished", [{"role": "assistant", "content": "0.67"}]))).passed


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("signal.signal(signal.SIGALRM, signal.SIG_DFL)", "need the main thread"),
        ("asyncio.get_event_loop()", "asyncio.run"),
        ("import rollmill; rollmill.run({})", "__main__"),
    ],
)
def test_an_import_that_needs_the_main_thread_is_refused_with_the_fix(tmp_path, line, fix):
    with pytest.raises(InputError, match=f"suite.py, line 5: .*{fix}"):
        load(tmp_path, line)


def test_a_suites_file_may_load_and_play_another(tmp_path):
    (tmp_path / "inner.py").write_text(HEAD + "def one(db): return 1\nsuite = Suite('inner', tools=[one], tasks=TASKS)")
    text = f"""
from tests.tasks.test_suite_thread import load_suite, resolve_ref, results
suite = load_suite(resolve_ref("inner.py", {{}}, {str(tmp_path)!r}))
assert asyncio.run(results(suite, "one")) == ["1"]
"""
    assert load(tmp_path, text).info.name == "inner"


def test_ctrl_c_ends_a_slow_import_and_the_next_one_works(tmp_path):
    endless = f"signal.pthread_kill(threading.main_thread().ident, {signal.SIGINT:d})\nwhile True: pass"
    with pytest.raises(KeyboardInterrupt):
        load(tmp_path, f"import time; time.sleep(0.2)\n{endless}")
    assert load(tmp_path, "suite = Suite('mended', tasks=TASKS)").info.name == "mended"
