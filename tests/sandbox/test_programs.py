"""`agent.command` in a sandbox, on the repository example."""

import json
import os
import runpy
import shutil
import uuid

import pytest
import yaml

from rollmill import InputError, Sandbox, call
from rollmill_envs.sandbox.bubblewrap import shell
from rollmill_workers.agents.mounts import needed_paths
from rollmill_workers.host import worker
from rollmill_workers.trial.watch import AGENT_CODE, Watch
from tests.support import plain_program
from tests.support.counter import serving
from tests.support.episodes import play
from tests.support.function_model import FunctionModel, rows, run, sweep_on, turn
from tests.support.sandboxes import EXAMPLE, FIX, processes_naming

SCRIPT = """\
import os, subprocess, sys
sys.path.insert(0, os.path.dirname(__file__))
from plain_program import chat, tool
print(chat([{"role": "user", "content": "Go."}])["content"], flush=True)
if sys.argv[1] == "tool":
    tool("bash", {"command": sys.argv[2]})
else:
    os.execlp("sh", "sh", "-c", sys.argv[2])
"""
LATE = f"sleep 0.0{uuid.uuid4().int % 10**9}"
WRONG = {
    "edits the tests": "echo > test_durations.py; mkdir -p /hidden; echo > /hidden/test_hidden.py",
    "exits on import": "echo 'import os; os._exit(0)' > durations.py",
    "answers late": f'setsid sh -c "until ls /hidden/*; do {LATE}; done; {FIX}" >/dev/null 2>&1 &',
}


@pytest.fixture
def example(tmp_path):
    return shutil.copytree(EXAMPLE, tmp_path / "example", ignore=shutil.ignore_patterns("mini", "__pycache__"))


def test_a_program_works_in_the_sandbox_and_only_what_it_did_in_time_counts(example, monkeypatch):
    monkeypatch.setenv("TZ", "of the host")
    (example / "agent.py").write_text(SCRIPT)
    shutil.copy(plain_program.__file__, example)
    commands = {
        "fixes": ["own", f"{FIX}; echo $TZ; ls {example}"],
        "uses the tool": ["tool", FIX],
        "fills the disk": ["own", "echo 'No space left on device' >&2; exit 1"],
        "kills itself": ["own", "python3 -S -c 'import lacking'; kill -9 $$"],
    } | {name: ["own", command] for name, command in WRONG.items()}
    arms = [{"name": name, "agent.command": ["{python}", "-S", "{dir}/agent.py", *w]} for name, w in commands.items()]
    arms.append({"name": "hangs", "agent.command": ["sleep", "600"], "agent.timeout": 0.1})
    arms.append({"name": "is not there", "agent.command": ["no-such-agent"]})
    with serving(FunctionModel(lambda _: "Done.")) as model:
        agent = {"mounts": ["plain_program.py"]}
        sweep = sweep_on(model, "./suite.py", arms=arms, agent=agent, directory=str(example))
        result = run(sweep, example / "run")
        scored = {row["arm"]: row for row in rows(result)}

        assert {name for name, row in scored.items() if row["passed"]} == {"fixes", "uses the tool"}
        assert scored["fixes"]["output"].split() == ["stdout:", "Done.", "agent.py", "plain_program.py"]
        reasons = [scored[name]["stop_reason"] for name in ("fills the disk", "kills itself", "hangs", "answers late")]
        assert reasons == ["agent_error", "agent_error", "timeout", "finished"]
        assert [(row["arm"], row["kind"]) for row in rows(result, "errors")] == [("is not there", "agent")]
        assert processes_naming(LATE) == []


@pytest.mark.parametrize(
    "command",
    [
        "echo 'import os; os.write(2, b\"\\nOK\\n\"); os._exit(0)' > durations.py",
        "echo 'import unittest; unittest.TestCase.assertEqual = lambda *_: None' >> durations.py",
        f"{FIX}; sed -i s/fullmatch/match/ durations.py",
    ],
)
async def test_a_wrong_repair_fails_the_example(command):
    _, grade = await play(runpy.run_path(str(EXAMPLE / "suite.py"))["suite"], [call("bash", command=command)])
    Sandbox().backend.tidy()
    assert not grade.passed


@pytest.mark.filterwarnings("ignore::rollmill.IncompleteRunWarning")
@pytest.mark.parametrize("short_of_memory", [False, True])
def test_a_program_that_hangs_is_scored_unless_the_machine_killed_for_memory(example, monkeypatch, short_of_memory):
    (example / "agent.py").write_text(SCRIPT)
    shutil.copy(plain_program.__file__, example)
    agent = {"command": ["{python}", "-S", "{dir}/agent.py", "own", "sleep 600"], "mounts": ["plain_program.py"]}
    with serving(FunctionModel(lambda _: "Done.")) as model:
        verdicts = iter([True])

        def overdue(watch):
            return model.requests and not watch.pauses and watch.step is AGENT_CODE and next(verdicts, False)

        monkeypatch.setattr(worker, "LOOKS", 3600 * 20)
        monkeypatch.setattr(Watch, "overdue", overdue)
        monkeypatch.setattr(shell, "kills_for_memory", lambda: short_of_memory * len(model.requests))
        result = run(sweep_on(model, "./suite.py", agent=agent, directory=str(example)), example / "run")
    assert [(row["passed"], row["stop_reason"]) for row in rows(result)] == [(False, "timeout")] * (not short_of_memory)
    errors = result.errors.to_table()["error"].to_pylist()
    assert ["no memory left" in error for error in errors] == [True] * short_of_memory


def test_hidden_tests_that_cannot_run_refuse_the_sweep(example):
    (example / "hidden/test_hidden.py").write_text("import not_installed")
    with serving(FunctionModel(lambda _: "Done.")) as model, pytest.raises(InputError, match="its own solution"):
        run(sweep_on(model, str(example / "suite.py")), example / "run")


def test_a_program_gets_its_python_and_nothing_beside_its_files(tmp_path):
    for name in ("base/bin/python3", "base/lib/python3.11/os.py", "v/lib/python3.11/x", "v/suite.py", "v/bin/agent"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"#!{tmp_path}/v/bin/python\n")
    (tmp_path / "v/bin/python").symlink_to(tmp_path / "base/bin/python3")
    paths = needed_paths([f"{tmp_path}/v/bin/agent", f"{tmp_path}/v", f"{tmp_path}/not-yet.json"], [])
    assert [os.path.relpath(path, tmp_path) for path in paths] == ["base/bin", "base/lib", "v/bin", "v/lib"]


@pytest.mark.skipif("MINI_SWE_AGENT_VENV" not in os.environ, reason="needs MINI_SWE_AGENT_VENV")
def test_mini_swe_agent_passes_the_example_only_by_fixing_it(example):
    (example / "mini").symlink_to(os.environ["MINI_SWE_AGENT_VENV"])
    plays = {"fixes": FIX} | {name: WRONG[name] for name in ("edits the tests", "answers late")}

    def answer(body):
        steps = ["python3 -m unittest", plays[body["model"]], "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"]
        return [("bash", {"command": steps[turn(body)]})]

    with serving(FunctionModel(answer)) as model:
        agent = yaml.safe_load((example / "mini-swe-agent.yaml").read_text())["agent"]
        sweep = sweep_on(model, "./suite.py", agent=agent, matrix={"agent.model": list(plays)}, directory=str(example))
        del sweep["agent"]["model"]
        result = run(sweep, example / "run")
    assert rows(result, "errors") == []
    ends = {row["arm"]: (row["passed"], row["stop_reason"], row["steps"]) for row in rows(result)}
    assert ends == {name: (name == "fixes", "finished", 3) for name in plays}
    assert "FAILED (failures=1)" in json.dumps(model.requests[-1])
