"""Where synchronous code runs, what its time limit counts, and what a stuck call costs the others."""

import asyncio
import contextvars
import decimal
import gc
import io
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import weakref
from contextlib import redirect_stdout
from queue import SimpleQueue

import pytest
import structlog

from rollmill import Suite, Task, Tool, ToolError, call
from rollmill_envs.blocking import delays
from rollmill_envs.blocking.calls import run_blocking
from rollmill_envs.blocking.scope import Scope
from rollmill_envs.blocking.suite_thread import suite_thread
from rollmill_envs.blocking.watchdog import watchdog
from rollmill_envs.errors import InfrastructureError
from rollmill_envs.protocol import Activity, TrialContext
from tests.support.counter import until
from tests.support.episodes import play


def run(work, timeout=60, parallel=False, activity=None, name="work"):
    trial = TrialContext(0, block_timeout=timeout, activity=activity or Activity())
    return asyncio.ensure_future(run_blocking(name, work, Scope(), trial, parallel))


def block(seconds):
    """On the clock of the time limits, which falls behind on a busy machine."""
    ticks, key = SimpleQueue(), object()
    with watchdog.lock:
        watchdog.watch(key, ticks.put)
    while seconds > 0:
        seconds -= ticks.get()
    with watchdog.lock:
        watchdog.forget(key)


def suite_of(tool, grade=lambda db: True, **options):
    return Suite("s", tools=[tool], tasks=[Task("t", "Go.", grade=grade)], **options)


async def result_of(suite, **context):
    (seen,), _ = await play(suite, [call("tool")], **context)
    return seen.text


class Pauses(Activity):
    def __init__(self):
        self.depths = [0]

    def pause(self):
        self.depths.append(self.depths[-1] + 1)

    def resume(self):
        self.depths.append(self.depths[-1] - 1)


def test_a_call_that_still_waited_when_its_loop_closed_is_not_kept():
    async def leave_one_waiting():
        await run(int)
        run(int, activity=(activity := Pauses()))
        await asyncio.sleep(0)
        return weakref.ref(activity)

    first, _ = asyncio.run(leave_one_waiting()), asyncio.run(leave_one_waiting())
    gc.collect()
    assert first() is None


class Blocker:
    """Stays in native code until it is released."""

    def __init__(self):
        self.began, self.release = threading.Event(), threading.Event()

    def __call__(self):
        self.began.set()
        self.release.wait()

    async def running(self):
        assert await asyncio.to_thread(self.began.wait, 60)


@pytest.fixture
def blocker():
    yield (blocker := Blocker())
    blocker.release.set()


async def test_tools_and_graders_run_on_one_thread_however_quick_they_are():
    threads = set()

    def tool(db):
        return threads.add(threading.get_ident()) or True

    suite = suite_of(tool, grade=tool)
    await asyncio.gather(*(play(suite, [call("tool")] * 20) for _ in range(50)))
    assert threads == {suite_thread.run(threading.get_ident)} != {threading.get_ident()}


async def test_a_tool_that_captures_its_output_gets_only_its_own():
    def tool(db):
        with redirect_stdout(io.StringIO()) as output:
            time.sleep(0.002)
            print(id(db), end="")
        return output.getvalue() == str(id(db))

    suite = suite_of(tool)
    assert set(await asyncio.gather(*(result_of(suite) for _ in range(30)))) == {"true"}


async def test_a_function_may_run_its_own_loop_wherever_it_runs():
    for parallel in (False, True):
        assert await run(lambda: asyncio.run(asyncio.sleep(0, 7)), parallel=parallel) == 7


@pytest.mark.parametrize("declared_by", ["tool", "suite", "run"])
async def test_many_parallel_calls_block_at_once(declared_by):
    barrier = threading.Barrier(200, timeout=30)
    tool = Tool.from_function(lambda db: barrier.wait(), name="tool", parallel=declared_by == "tool")
    suite = suite_of(tool, parallel_tools=declared_by == "suite")
    results = await asyncio.gather(*(result_of(suite, parallel_tools=declared_by == "run") for _ in range(200)))
    assert sorted(map(int, results)) == list(range(200))


@pytest.mark.parametrize("parallel", [False, True])
async def test_a_blocked_call_is_given_up_and_its_neighbours_go_on(parallel, blocker):
    home = await run(threading.get_ident)
    stuck, neighbours = run(blocker, 0.05, parallel), [run(lambda: 1, 0.5, parallel) for _ in range(5)]
    with pytest.raises(InfrastructureError, match=r"blocked for more than 0\.05 s"):
        await stuck
    assert await asyncio.gather(*neighbours) == [1] * 5
    blocker.release.set()
    async with asyncio.timeout(60):
        while await run(threading.get_ident) != home:
            pass


@pytest.mark.parametrize("parallel", [False, True])
async def test_a_spinning_call_is_interrupted(parallel):
    ended = threading.Event()

    def spin():
        try:
            while True:
                pass
        finally:
            ended.set()

    with pytest.raises(InfrastructureError, match="blocked"):
        await run(spin, 0.05, parallel)
    assert ended.wait(30)
    assert await run(lambda: 1, parallel=parallel) == 1


async def test_a_call_that_keeps_the_interpreters_lock_for_long_stretches_times_out():
    def spin():
        for _ in range(40):
            sum(range(10**7))

    with pytest.raises(InfrastructureError, match="blocked"):
        await run(spin, 0.5)


async def test_system_exit_ends_only_the_call():
    with pytest.raises(InfrastructureError, match="SystemExit"):
        await run(lambda: exit(3))


async def test_queueing_counts_against_no_timeout():
    assert await asyncio.gather(run(lambda: block(0.5)), run(lambda: 1, timeout=0.3)) == [None, 1]


def test_time_in_a_stopped_process_counts_against_no_timeout():
    script = """
import asyncio, os, signal, time
from tests.environments.test_blocking import run
def work():
    time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(0.1)
async def main():
    await run(work, timeout=1)
asyncio.run(main())
"""
    with subprocess.Popen([sys.executable, "-c", script]) as process:
        os.waitpid(process.pid, os.WUNTRACED)
        time.sleep(1.5)
        process.send_signal(signal.SIGCONT)
    assert process.returncode == 0


async def test_parallel_calls_are_not_charged_for_waiting_on_the_interpreters_lock():
    def compute():
        end = time.thread_time() + 0.1
        while time.thread_time() < end:
            sum(range(1000))

    await asyncio.gather(*(run(compute, timeout=1, parallel=True) for _ in range(24)))


async def test_a_trial_is_paused_except_while_its_call_runs():
    pauses = Pauses()
    assert await run(lambda: pauses.depths[-1], activity=pauses) == 0
    assert pauses.depths == [0, 1, 0, 1, 0]


async def test_cancelled_calls_leave_no_pause_and_a_queued_one_never_runs(blocker):
    ran, first, second = [], Pauses(), Pauses()
    calls = [run(blocker, activity=first), run(lambda: ran.append(1), activity=second)]
    await blocker.running()
    for waiting in calls:
        waiting.cancel()
    blocker.release.set()
    await asyncio.wait(calls)
    await run(lambda: None)
    assert (ran, first.depths[-1], second.depths) == ([], 0, [0, 1, 0])


async def test_a_trial_is_paused_while_another_solves_its_task():
    async def tool(db):
        await solved.wait()

    solved, pauses = asyncio.Event(), Pauses()
    suite = Suite("s", tools=[tool], tasks=[Task("t", "Go.", solution=[call("tool")])])
    trials = asyncio.gather(play(suite), play(suite, activity=pauses))
    await asyncio.sleep(0)
    assert pauses.depths == [0, 1]
    solved.set()
    await trials
    assert pauses.depths == [0, 1, 0]


@pytest.fixture
def short_window(monkeypatch):
    monkeypatch.setattr(delays, "_WINDOW_S", 0.1)
    monkeypatch.setattr(suite_thread, "_delays", delays.Delays())


@pytest.mark.parametrize(("seconds", "calls"), [(0.35, 2), (0.005, 40)])
async def test_a_function_that_holds_up_others_is_named_once(short_window, seconds, calls):
    name = f"takes_{seconds}"
    with structlog.testing.capture_logs() as logs:
        await asyncio.gather(*(run(lambda: block(seconds), name=name) for _ in range(calls - 1)), run(lambda: None))
        await until(lambda: logs, 30)
    (warning,) = [log["event"] for log in logs if log["event"].startswith(name)]
    assert "parallel=True" in warning


async def test_a_slow_call_that_nobody_waits_for_gets_no_warning(short_window):
    with structlog.testing.capture_logs() as logs:
        await run(lambda: block(0.35), name="alone")
    assert not [log for log in logs if log["event"].startswith("alone")]


def set_a_handler(db):
    return signal.signal(signal.SIGALRM, signal.SIG_DFL)


def report_politely(db):
    try:
        set_a_handler(db)
    except ValueError as error:
        raise ToolError(str(error)) from None


@pytest.mark.parametrize(
    ("function", "fix"),
    [
        (set_a_handler, "subprocess"),
        (report_politely, "subprocess"),
        (lambda db: asyncio.get_event_loop(), "asyncio.run"),
    ],
)
async def test_a_call_that_needs_the_main_thread_is_an_error_with_the_fix(function, fix):
    with pytest.raises(InfrastructureError, match=fix):
        await result_of(suite_of(Tool.from_function(function, name="tool")))
    with pytest.raises(InfrastructureError, match=fix):
        await play(suite_of(set_a_handler, grade=function))


async def test_a_tool_that_looked_for_a_loop_first_may_still_refuse():
    def tool(db):
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            raise ToolError("No such order.") from None

    assert await result_of(suite_of(tool)) == "No such order."


@pytest.mark.parametrize("parallel", [False, True])
async def test_a_tool_sees_its_callers_context_variables(parallel):
    variable = contextvars.ContextVar("variable")
    suite = suite_of(Tool.from_function(lambda db: variable.get(), name="tool", parallel=parallel))
    variable.set("this trial")
    assert await result_of(suite) == "this trial"


def rounding(db, arguments):
    return decimal.getcontext().rounding


async def test_a_suite_object_takes_its_decimal_context_to_other_processes():
    with decimal.localcontext(rounding=decimal.ROUND_UP):
        suite = Suite("s", tools=[Tool("tool", "", {}, rounding)], tasks=[Task("t", "Go.", solution=[])])
    assert await result_of(suite) == await result_of(pickle.loads(pickle.dumps(suite))) == decimal.ROUND_UP


def test_a_forked_process_has_a_suite_thread_of_its_own():
    script = """
import os
from rollmill_envs.blocking.suite_thread import suite_thread
suite_thread.run(os.getpid)
if os.fork():
    raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
assert suite_thread.run(os.getpid) == os.getpid()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
