import asyncio
import os
import shlex
import signal
import subprocess
import sys

import psutil
import pytest

from rollmill import Suite, Task
from rollmill.results import Run
from rollmill.simulator import Behaviour, serve
from rollmill_envs.errors import InputError
from rollmill_tasks.loader import SuiteRef
from tests.orchestrator.simulator.shop import SHOP, complete, header
from tests.perf.harness import ROLLMILL, ROOT
from tests.support.counter import running, wait_until

PARENT = """
import asyncio, signal
from rollmill.simulator import serve
from rollmill_tasks.loader import SuiteRef

async def main():
    async with serve([SuiteRef("tests.orchestrator.simulator.shop")]) as base_url:
        signal.signal(signal.SIGINT, lambda *_: print("interrupted", flush=True))
        print(base_url, flush=True)
        await asyncio.sleep(100)

asyncio.run(main())
"""


async def test_it_serves_a_suite_object_with_local_functions_and_then_ends():
    suite = Suite(name="local", tasks=[Task(id="t", prompt="Hi", grade=lambda db: True, answer="Hello.")])
    before = psutil.Process().children()
    async with serve([SuiteRef(suite)]) as base_url:
        assert base_url.startswith("http://127.0.0.1:")
        assert (await complete(base_url, headers=header("t", suite="local"))).choices[0].message.content == "Hello."
    assert set(psutil.Process().children()) <= set(before)


async def test_bad_input_in_the_child_reaches_the_caller(tmp_path):
    with pytest.raises(InputError, match=r"absent\.jsonl"):
        async with serve([SHOP], Behaviour(replay=tmp_path / "absent.jsonl")):
            pass


def test_it_outlasts_a_ctrl_c_but_not_its_parent():
    command = [sys.executable, "-c", PARENT]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, start_new_session=True) as parent:
        try:
            base_url = parent.stdout.readline().strip()
            (child,) = psutil.Process(parent.pid).children()
            os.killpg(parent.pid, signal.SIGINT)
            assert parent.stdout.readline() == "interrupted\n"
            assert asyncio.run(complete(base_url)).choices[0].message.tool_calls
        finally:
            parent.kill()
    wait_until(lambda: not running([child]))


def test_the_command_that_simulate_prints_runs_the_sweep_without_keys(tmp_path):
    (tmp_path / "sweep.yaml").write_text(
        f"""
        suites: [{{use: {ROOT}/tests/orchestrator/simulator/shop.py, limit: 3}}]
        endpoints:
          one: {{base_url: "http://127.0.0.1:1/v1", api: anthropic, api_key_env: UNSET_KEY}}
          two: {{base_url: "http://127.0.0.1:1/v2"}}
        models: {{near: {{endpoint: two}}}}
        matrix: {{agent.model: [near, unplaced-1.5], agent.strategy: [tool-calling, react]}}
        run: {{workers: 0}}
        """
    )
    (tmp_path / "runs/simulated/sweep").mkdir(parents=True)  # An earlier rehearsal, which must not be resumed.
    command = [*ROLLMILL, "simulate", "sweep.yaml", "--mistakes", "0", "--set", "repeats=2"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert "Serving" in server.stderr.readline()
            _, *arguments = shlex.split(server.stderr.readline())
            subprocess.run([*ROLLMILL, *arguments], cwd=tmp_path, check=True)
        finally:
            server.terminate()
        base_url, last_words = server.communicate()
    assert (server.returncode, last_words.splitlines()[-1]) == (0, "72 calls, 0 over a limit, 0 failed.")
    assert "/rollmill-simulated/" in base_url
    trials = Run(tmp_path / "runs/simulated/sweep-2").trials.to_table(columns=["passed", "simulated"]).to_pylist()
    assert trials == [{"passed": True, "simulated": True}] * 24
