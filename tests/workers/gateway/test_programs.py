"""`agent.command`."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import rollmill
from rollmill.cli.transcript import trial_lines
from rollmill_envs.errors import InputError
from tests.support import plain_program
from tests.support.counter import until
from tests.support.gateway import PLAIN, SHIP, says, shop, spoken, sweeping
from tests.support.scripted_http import serving

pytestmark = pytest.mark.filterwarnings("ignore::rollmill.IncompleteRunWarning")

DAEMON = "setsid sleep 60 & echo $! $$ $PWD > {file}.new; mv {file}.new {file}; "


def is_gone(file):
    *pids, folder = file.read_text().split()
    return not any(psutil.pid_exists(int(pid)) for pid in pids) and not os.path.exists(folder)


async def test_a_program_plays_a_trial_and_its_output_is_shown(tmp_path):
    async with sweeping(tmp_path, says(**SHIP), says(text="Sent.\n")) as (run, _):
        [row] = await run(command=PLAIN)
    assert (row["passed"], row["stop_reason"], row["steps"], row["output"]) == (
        True,
        "finished",
        2,
        "stdout:\nSent.\n\n",
    )
    assert spoken(row)[2:] == [("assistant", None), ("tool", "o1 is on its way"), ("assistant", "Sent.\n")]
    assert "  Sent." in [line for line, _ in trial_lines(row, [])]


async def test_a_program_gets_its_values_as_text_and_no_key(tmp_path, monkeypatch):
    for name in ("OPENAI_API_KEY", "MY_KEY", "GIVEN"):
        monkeypatch.setenv(name, f"marker-{name}-0123456789")
    prompt, seen = "$(touch x) {dir} ${MY_KEY} 'é\"", tmp_path / "seen"
    code = f"import json, os, sys; json.dump([sys.argv[1:], dict(os.environ), os.listdir()], open({str(seen)!r}, 'w'))"
    command = ["{python}", "-c", f"{code}; print(os.environ)", "{ROLLMILL_PROMPT}", "{unknown} ${HOME}"]
    env = {"PASSED": "${GIVEN}", "MODEL": "openai/{ROLLMILL_MODEL}"}
    async with sweeping(tmp_path / "run", suite=shop(prompt=prompt), endpoint={"api_key_env": "MY_KEY"}) as (run, _):
        [row] = await run(command=command, env=env)
    arguments, variables, files = json.loads(seen.read_text())
    assert (arguments, files) == ([prompt, "{unknown} ${HOME}"], [])
    assert [name for name, value in variables.items() if "marker" in value] == ["PASSED"]
    assert (variables["MODEL"], variables["ROLLMILL_SYSTEM"]) == ("openai/m", "Be brief.")
    assert "marker" not in repr(row) and variables["OPENAI_API_KEY"] not in repr(row)


@pytest.mark.parametrize(("script", "stop"), [("sleep 300", "timeout"), ("echo Done", "finished")])
async def test_every_process_is_stopped_before_grading(tmp_path, script, stop):
    file = tmp_path / "pids"
    suite = shop(solution=None, grade=lambda db: file.exists() and is_gone(file))
    async with sweeping(tmp_path / "run", suite=suite) as (run, _):
        [row] = await run(command=["sh", "-c", DAEMON.format(file=file) + script], timeout=1.5)
    assert (row["passed"], row["stop_reason"]) == (True, stop)


async def test_a_crash_scores_0_and_what_is_not_the_programs_doing_is_an_error(tmp_path):
    commands = {
        "crash": ["{python}", "-c", "1 / 0"],
        "package": ["{python}", "-c", "import no_such_package"],
        "missing": ["no-such-program"],
        "missing in a shell": ["sh", "-c", "no-such-program"],
        "killed": ["sh", "-c", "kill -9 $$"],
        "flood": ["head", "-c", "3000000", "/dev/zero"],
    }
    async with sweeping(tmp_path, suite=shop(solution=[]), matrix={"agent.command": commands}) as (run, _):
        rows = await run()
    outcomes = {dict(row["factors"])["agent.command"]: row.get("kind") or row["reward"] for row in rows}
    assert outcomes == dict.fromkeys(commands, "agent") | {"crash": 0}
    assert rows[0]["stop_reason"] == "agent_error" and "ZeroDivisionError" in rows[0]["traceback"]


@pytest.mark.parametrize(
    ("agent", "problem"),
    [
        ({"command": ["x"], "strategy": "react"}, "both say what the agent is"),
        ({"timeout": 5}, "for an `agent.command`"),
        ({"command": ["python", "{dir}/absent.py"]}, "there is no file"),
        ({"command": "python here.py"}, r"write \"\{dir\}/here.py\""),
        ({"command": [{"python": None}]}, "needs quotes"),
    ],
)
def test_a_mistaken_command_is_refused(tmp_path, agent, problem):
    (tmp_path / "here.py").touch()
    sweep = {"suites": [{"use": "office", "limit": 1}], "agent": {"model": "m", **agent}}
    (tmp_path / "sweep.json").write_text(json.dumps(sweep))
    with pytest.raises(InputError, match=problem):
        rollmill.run(tmp_path / "sweep.json", out=tmp_path / "run", simulate=True)


async def test_nothing_outlives_a_killed_run_and_a_resume_repeats_only_the_call_in_flight(tmp_path):
    file = tmp_path / "pids"
    (tmp_path / "suite.py").write_text("from tests.support.gateway import shop\nsuite = shop()")
    script = DAEMON.format(file=file) + f"exec {sys.executable} -S {plain_program.__file__}"
    async with serving(says(**SHIP), [300], says(text="Sent.")) as server:
        sweep = {"suites": ["./suite.py"], "endpoints": {"e": {"base_url": server.url}}, "run": {"workers": 0}}
        (tmp_path / "s.json").write_text(json.dumps(sweep | {"agent": {"model": "m", "command": ["sh", "-c", script]}}))
        command = [sys.executable, "-m", "rollmill", "run", tmp_path / "s.json", "--out", tmp_path / "run"]
        with subprocess.Popen(command, cwd=Path(plain_program.__file__).parents[2]) as driver:
            await until(lambda: len(server.requests) == 2 or driver.poll() is not None)
            driver.send_signal(signal.SIGKILL)
        await until(lambda: is_gone(file), 30)
        result = await rollmill.run_async(tmp_path / "s.json", out=tmp_path / "run", quiet=True)
    [row] = result.trials.to_table().to_pylist()
    assert (row["passed"], row["restarts"], row["steps"], len(server.requests)) == (True, 0, 2, 3)


@pytest.mark.parametrize("victim", ["$PPID", "$(cut -d' ' -f4 /proc/$PPID/stat)"])
async def test_nothing_outlives_a_killed_supervisor(tmp_path, victim):
    file = tmp_path / "pids"
    async with sweeping(tmp_path / "run") as (run, _):
        await run(command=["sh", "-c", DAEMON.format(file=file) + f"kill -9 {victim}; sleep 0.1"])
    assert is_gone(file)


async def test_a_run_with_a_timed_out_program_can_grow_however_fast_the_replay_is(tmp_path):
    once = f"[ -e {tmp_path}/ran ] || {{ touch {tmp_path}/ran; sleep 300; }}; echo Done"
    for repeats in (1, 2):
        async with sweeping(tmp_path / "run", repeats=repeats) as (run, _):
            rows = await run(command=["sh", "-c", once], timeout=1)
    assert sorted(row["stop_reason"] for row in rows) == ["finished", "timeout"]


@pytest.mark.parametrize(("said", "passes"), [("It is lost.", False), ("It is on its way.", True)])
async def test_a_log_on_stdout_is_not_what_the_agent_said(tmp_path, said, passes):
    code = f"""
import runpy
own = runpy.run_path({plain_program.__file__!r})
print("Step 1", own["chat"]([dict(role="user", content="1")]), own["tool"]("ship", dict(order="o1")), sep="\\n")
print("Step 2", own["chat"]([dict(role="user", content="2")]), sep="\\n")"""
    final = says(text="", calls=[("final_answer", json.dumps({"answer": said}))])
    async with sweeping(tmp_path, says(**SHIP), final, suite=shop(says="on its way")) as (run, _):
        [row] = await run(command=["{python}", "-S", "-c", code])
    assert (row["passed"], spoken(row)[-1]) == (passes, ("assistant", said))


async def test_a_program_that_fails_for_want_of_its_token_gets_no_score(tmp_path):
    async with sweeping(tmp_path) as (run, _):
        rows = await run(command=PLAIN, env={"OPENAI_API_KEY": "another"})
    assert rows and all("had the trial's token" in row["error"] for row in rows)
