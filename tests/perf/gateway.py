"""The gateway: real frameworks' verdicts, what a call costs, and how many framework agents can be live.

python -m tests.perf.gateway verdicts --python NAME=PYTHON ...   examples/programs/with_NAME.py, each in its environment
python -m tests.perf.gateway cpu --litellm PROGRAM
python -m tests.perf.gateway live [--trials 5000]

`verdicts` needs tau-bench's data and recorded conversations in $ROLLMILL_DATA.
The exit status is 1 if a target is missed.
"""

import argparse
import asyncio
import json
import os
import socket
import sys
from pathlib import Path

import aiohttp
import psutil
import uvloop

import rollmill
from rollmill.simulator import Behaviour
from rollmill.simulator.server import Simulator
from rollmill_tasks.loader import SuiteRef
from tests.perf import harness
from tests.perf.loop8 import workload
from tests.perf.loop8.mock import Mock
from tests.perf.loop8.suite import TASKS

EXAMPLES = harness.ROOT / "examples/programs"
LOOP8 = str(harness.ROOT / "tests/perf/loop8/suite.py")
OPEN_GATEWAY = str(harness.ROOT / "tests/perf/open_gateway.py")
CALLS = 224
AT_ONCE = 16


async def verdicts(options):
    """Arms that have one name get the same seeded mistakes, so each agent has a run of its own."""
    replay = Path(os.environ["ROLLMILL_DATA"]) / "tau-bench/airline_gpt4o_replay.jsonl.gz"
    agents = {"built-in": {}} | {
        name: {"command": [python, str(EXAMPLES / f"with_{name}.py")]}
        for name, python in (pair.split("=") for pair in options.python)
    }
    suites = [("office", {}, Behaviour(mistakes=0.9)), ("tau-bench", {"domain": "airline"}, Behaviour(replay=replay))]
    met = True
    for use, settings, behaviour in suites:
        expected = None
        for name, agent in agents.items():
            async with (simulator := Simulator([SuiteRef(use, settings)], behaviour)).listen() as url:
                suite = {"use": use, "limit": options.tasks, **settings}
                sweep = harness.sweep_for(suite, url, repeats=1, concurrency=4)
                sweep["agent"] |= agent
                sweep["models"]["mock"]["price"] = {"input": 1, "output": 3}
                with harness.scratch() as folder:
                    rows = (await rollmill.run_async(sweep, out=folder, quiet=True)).trials.to_table().to_pylist()
            found = {row["task_id"]: [row[key] for key in ("reward", "stop_reason", "tool_calls")] for row in rows}
            expected = expected or found

            def total(column, rows=rows):
                return sum(row[column] + (row[f"user_{column}"] or 0) for row in rows)

            served = simulator.stats.input_tokens, simulator.stats.output_tokens
            counted = (total("input_tokens"), total("output_tokens")) == served
            counted &= abs(total("cost_usd") - (served[0] + 3 * served[1]) / 1e6) < 1e-9
            same = sum(found.get(task) == outcome for task, outcome in expected.items())
            print(f"{use}, {name}: {same} of {len(expected)} as the built-in agent's, ", end="")
            print(f"{sum(row['passed'] for row in rows)} pass; tokens and cost {'equal' if counted else 'DIFFER'}")
            for task in (task for task in expected if found.get(task) != expected[task]):
                print(f"  task {task}: {found.get(task)}, not {expected[task]}")
            met &= counted and same == len(expected)
    return met


async def cpu_ms_a_call(pid, url, key):
    """Of the process and its descendants, after calls that warm it up."""
    family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]

    async def client(session, numbers):
        for number in numbers:
            messages = [{"role": "system", "content": workload.SYSTEM}, {"role": "user", "content": f"No. {number}"}]
            body = {"model": "mock", "messages": messages, "tools": workload.TOOLS, "stream": True}
            async with session.post(f"{url}/chat/completions", json=body) as reply:
                assert b"[DONE]" in await reply.read() and reply.ok

    def used():
        return sum(sum(process.cpu_times()[:2]) for process in family if process.is_running())

    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {key}"}) as session:
        for _ in range(2):
            before, numbers = used(), iter(range(CALLS))
            await asyncio.gather(*(client(session, numbers) for _ in range(AT_ONCE)))
    return (used() - before) / CALLS * 1000


async def cpu(options):
    async with Mock().listen() as url:
        with harness.scratch() as folder:
            sweep = harness.sweep_for({"use": LOOP8, "limit": 1}, url, repeats=1, concurrency=1)
            sweep["agent"] |= {
                "strategy": OPEN_GATEWAY,
                "options": {"marker": str(folder / "open")},
                "max_steps": 3 * CALLS,
            }
            (folder / "sweep.json").write_text(json.dumps(sweep))
            run = await asyncio.create_subprocess_exec(
                *harness.ROLLMILL, "run", folder / "sweep.json", "--out", folder / "run", stdout=-3
            )
            while not (folder / "open").exists():
                assert run.returncode is None
                await asyncio.sleep(0.2)
            await asyncio.sleep(5)  # for the end of Ray's start
            ours = await cpu_ms_a_call(run.pid, *json.loads((folder / "open").read_text()))
            (folder / "open").unlink()
            await run.wait()
            theirs = await litellm_ms(options.litellm, url, folder)
    print(f"a streamed call: gateway {ours:.2f} ms over all processes, LiteLLM's proxy {theirs:.1f} ms")
    return harness.verdict("CPU against LiteLLM's proxy", ours / theirs, "x", 0.1)


async def litellm_ms(program, url, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, key = free.getsockname()[1], f"sk-{os.urandom(16).hex()}"
    upstream = {"model": "hosted_vllm/mock", "api_base": url, "api_key": "none", "use_chat_completions_api": True}
    config = {
        "model_list": [{"model_name": "mock", "litellm_params": upstream}],
        "litellm_settings": {"telemetry": False},
    }
    (folder / "litellm.yaml").write_text(json.dumps(config | {"general_settings": {"master_key": key}}))
    lists = "MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES"
    offline = os.environ | {f"LITELLM_LOCAL_{name}": "True" for name in lists}
    arguments = "--config", folder / "litellm.yaml", "--host", "127.0.0.1", "--port", str(port)
    proxy = await asyncio.create_subprocess_exec(program, *arguments, env=offline, stdout=-3, stderr=-3)
    try:
        while True:
            try:
                return await cpu_ms_a_call(proxy.pid, f"http://127.0.0.1:{port}/v1", key)
            except aiohttp.ClientConnectorError:
                await asyncio.sleep(1)
    finally:
        proxy.kill()
        await proxy.wait()


async def live(options):
    """Each agent is held at the last of loop8's calls until all are there."""
    async with (mock := Mock()).listen() as url:
        mock.hold = harness.Hold(options.trials)
        sweep = harness.sweep_for({"use": LOOP8}, url, repeats=options.trials // TASKS, concurrency=options.trials)
        sweep["agent"]["strategy"] = str(EXAMPLES / "in_worker.py")
        sweep["run"]["workers"] = options.workers
        usage = await harness.measure_sweep(sweep, passes=options.trials)
    print(f"{options.trials:,} live at once in {mock.hold.rss / 2**30:.2f} GiB; all passed, in {usage.wall_s:.0f} s")
    return mock.calls == options.trials * workload.TURNS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["verdicts", "cpu", "live"])
    parser.add_argument("--python", nargs="+", default=[])
    parser.add_argument("--tasks", type=int, default=10)
    parser.add_argument("--litellm", default="litellm")
    parser.add_argument("--trials", type=int, default=5000)
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    return not uvloop.run(globals()[options.what](options))


if __name__ == "__main__":
    sys.exit(main())
