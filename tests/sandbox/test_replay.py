"""Commands that print something else each time, under resume, regrade, reuse and fork."""

import asyncio
import json
import os
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

import rollmill
from rollmill import InputError
from rollmill.runtime.runner import prepare
from rollmill.sweep.load import load_sweep
from rollmill_envs.sandbox.bubblewrap import helpers, upper
from rollmill_envs.sandbox.trial import check_machine
from tests.orchestrator.cli.conftest import cli  # noqa: F401
from tests.support import plain_program
from tests.support.counter import family, running, serving, start, wait_until
from tests.support.function_model import FunctionModel, outage, rows, run, sweep_on, turn, write
from tests.support.pictures import b64, picture
from tests.support.sandboxes import prompt_of, typist

ANY = "cat /proc/sys/kernel/random/uuid"
COMMANDS = {
    "varies": [f"echo 1 > f; {ANY}", "echo 2 >> f"],
    "writes what varies": [f"{ANY} | tee f", "echo 2 >> f"],
}
SUITE = f"""
    from rollmill import Sandbox, Suite, Task, bash

    async def grade(db):
        return VERDICT, (await db.sandbox.run("cat f")).stdout

    tasks = [Task(name, name, checks=[grade]) for name in {list(COMMANDS)}]
    suite = Suite("s", sandbox=Sandbox("files"), tools=[bash], tasks=tasks)
"""


def suite_in(folder, verdict="True"):
    (folder / "files").mkdir(parents=True, exist_ok=True)
    return write(folder, suite=SUITE.replace("VERDICT", verdict))


def graded_on(result):
    return [json.loads(row["grade"])["checks"][0]["detail"] for row in rows(result)]


def shown(row):
    return [message["content"] for message in json.loads(row["messages"]) if message["role"] == "tool"]


def regrade(sweep, original, out):
    launch = prepare(load_sweep(sweep), out, regrades=rollmill.open(original))
    asyncio.run(launch.run(None, asyncio.Event(), quiet=True))
    return rollmill.open(out)


@pytest.fixture
def model():
    with serving(typist(lambda body: COMMANDS[prompt_of(body)])) as served:
        yield served


def test_a_resume_keeps_what_was_seen_unless_the_files_now_differ(tmp_path, model):
    sweep, answer = sweep_on(model, suite_in(tmp_path)), model.answer
    model.answer = lambda body: outage() if turn(body) == 2 else answer(body)
    first = [shown(row) for row in rows(run(sweep, tmp_path / "run"), "errors")]
    model.answer = answer
    result = run(sweep, tmp_path / "run")
    varies, writes = rows(result)
    assert (shown(varies), varies["restarts"], writes["restarts"]) == (first[0], 0, 1)
    assert graded_on(result) == ["1\n2\n", f"{shown(writes)[0]}\n2\n"]


def test_an_ended_episode_is_graded_on_the_files_that_it_left(tmp_path, model):
    (tmp_path / "broken").touch()
    sweep = sweep_on(model, suite_in(tmp_path, f"1 / (not __import__('os').path.exists('{tmp_path}/broken')) > 0"))
    errors = rows(run(sweep, tmp_path / "run"), "errors")
    (tmp_path / "broken").unlink()
    calls, result = len(model.requests), run(sweep, tmp_path / "run")
    assert graded_on(result) == ["1\n2\n", f"{shown(errors[1])[0]}\n2\n"]

    again = regrade(sweep_on(model, suite_in(tmp_path / "new", "False")), tmp_path / "run", tmp_path / "regraded")
    assert (graded_on(again), [row["passed"] for row in rows(again)]) == (graded_on(result), [False, False])
    assert len(model.requests) == calls

    assert run(sweep | {"repeats": 2}, tmp_path / "run").complete
    other = suite_in(tmp_path / "other")
    (tmp_path / "other/files/new").touch()
    refused = regrade(sweep_on(model, other), tmp_path / "run", tmp_path / "refused")
    assert rows(refused) == [] and "starts from other files" in rows(refused, "errors")[0]["error"]


def test_files_that_were_too_large_to_keep_must_come_out_the_same(tmp_path, model, monkeypatch):
    monkeypatch.setattr(upper, "MOST_SAVED", 0)
    monkeypatch.setitem(COMMANDS, "varies", [f"echo 1 > f; {ANY}"])
    monkeypatch.setitem(COMMANDS, "writes what varies", [f"{ANY} > f"])
    run(sweep := sweep_on(model, suite_in(tmp_path)), tmp_path / "run")
    again = regrade(sweep, tmp_path / "run", tmp_path / "regraded")
    assert graded_on(again) == ["1\n"] and "too large to keep" in rows(again, "errors")[0]["error"]
    assert run(sweep | {"repeats": 2}, tmp_path / "run").complete


def test_reuse_goes_on_from_todays_output_and_a_fork_from_the_stored_one(tmp_path, model, cli):  # noqa: F811
    old = rows(run(sweep := sweep_on(model, suite_in(tmp_path)), tmp_path / "old"))
    calls, new = len(model.requests), run(sweep, tmp_path / "new", reuse=tmp_path / "old")
    assert len(model.requests) - calls == 4
    assert graded_on(new)[1] == f"{shown(rows(new)[1])[0]}\n2\n" != f"{shown(old[1])[0]}\n2\n"

    arguments = ["fork", tmp_path / "old", old[0]["trial_id"], "--at", 1, "--repeats", 2, "--out", tmp_path / "forks"]
    assert cli(*arguments).code == 0
    assert [shown(row) for row in rows(rollmill.open(tmp_path / "forks"))] == [shown(old[0])] * 2
    code, _, err = cli(
        "fork", tmp_path / "old", old[1]["trial_id"], "--at", 2, "--repeats", 1, "--out", tmp_path / "no"
    )
    assert code == 3 and "the sandbox's files or the command's status differ" in err and "--at 0." in err


@pytest.mark.parametrize("kept", [upper.MOST_SAVED, 0])
def test_a_regrade_has_what_a_program_wrote_and_the_run_has_no_key(tmp_path, monkeypatch, kept):
    monkeypatch.setattr(upper, "MOST_SAVED", kept)
    monkeypatch.setenv("SOME_TOKEN", key := "a-secret-of-the-agents-0123456789")
    script = f'echo 1 > f; echo $TOKEN > /tmp/t; "{{python}}" -S {plain_program.__file__}'
    agent = {"command": ["sh", "-c", script], "mounts": [plain_program.__file__]}
    agent["env"] = {"TOKEN": "${SOME_TOKEN}", "PYTHON": "{python}"}
    with serving(typist(lambda _: [])) as model:
        sweep = sweep_on(model, {"use": suite_in(tmp_path), "limit": 1}, agent=agent)
        (row,) = rows(run(sweep, tmp_path / "run"))
        assert key.encode() not in row["record"]
        assert graded_on(regrade(sweep, tmp_path / "run", tmp_path / "regraded")) == ["1\n"]
        assert len(model.requests) == 1


SUBMITS = """
    from rollmill import Sandbox, Suite, Task

    async def submit(db) -> str:
        db["answer"] = (await db.sandbox.run("cat f")).stdout
        return "Thank you."

    tasks = [Task("t", "Go.", checks=[lambda db: (True, db["answer"])])]
    suite = Suite("s", state={"answer": ""}, sandbox=Sandbox(), tools=[submit], tasks=tasks)
"""


def test_what_a_tool_took_from_a_programs_files_is_regraded_rightly_or_not_at_all(tmp_path):
    program = f'"$PYTHON" -S {plain_program.__file__}'
    arms = [{"name": way, "agent.command": ["sh", "-c", f"{way} > f; {program}"]} for way in ("echo 1", ANY)]
    agent = {"mounts": [plain_program.__file__], "env": {"PYTHON": "{python}"}}
    with serving(FunctionModel(lambda body: "Done." if turn(body) else [("submit", {})])) as model:
        sweep = sweep_on(model, write(tmp_path, suite=SUBMITS), agent=agent, arms=arms)
        assert len(rows(run(sweep, tmp_path / "run"))) == 2
        again = regrade(sweep, tmp_path / "run", tmp_path / "regraded")
        assert (graded_on(again), [row["kind"] for row in rows(again, "errors")]) == (["1\n"], ["diverged"])
        assert run(sweep, tmp_path / "run").complete


def test_a_sweep_is_refused_where_there_can_be_no_sandbox(tmp_path, model, monkeypatch):
    file = suite_in(tmp_path)
    with pytest.raises(InputError, match="could read"):
        run(sweep_on(model, file), tmp_path / "files/run")
    (tmp_path / "tools").mkdir()
    agent = {"command": ["true"], "mounts": ["{dir}/tools"]}
    with pytest.raises(InputError, match="could read"):
        run(sweep_on(model, file, agent=agent, directory=str(tmp_path)), tmp_path / "tools/run")

    with pytest.raises(InputError, match=r"must be below run\.tool_timeout"):
        run(sweep_on(model, file, run={"tool_timeout": 60}), tmp_path / "run")

    rooted = write(tmp_path, rooted=SUITE.replace('Sandbox("files")', 'Sandbox(root="files")'))
    with pytest.raises(InputError, match=r"its sandbox cannot start.*has no /bin"):
        run(sweep_on(model, rooted), tmp_path / "rooted")

    monkeypatch.setenv("PATH", str(tmp_path))
    helpers.program.cache_clear()
    check_machine.cache_clear()
    with pytest.raises(InputError, match="apt install bubblewrap"):
        run(sweep_on(model, file), tmp_path / "run")
    assert model.requests == []


def test_a_killed_run_resumes_to_one_row_a_trial_and_leaves_nothing(tmp_path, model, monkeypatch):
    (scratch := tmp_path / "tmp").mkdir()
    monkeypatch.setitem(COMMANDS, "writes what varies", ["echo 3 > f; setsid sleep 600 &", "echo 2 >> f"])
    held, answer = [], model.answer

    async def hold(body):
        held.append(body)
        await asyncio.Event().wait()

    model.answer = lambda body: hold(body) if turn(body) == 1 else answer(body)
    (tmp_path / "sweep.json").write_text(json.dumps(sweep := sweep_on(model, suite_in(tmp_path), repeats=3)))
    environment = os.environ | {"TMPDIR": str(scratch)}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with start("run", tmp_path / "sweep.json", "--out", tmp_path / "run", env=environment, **quiet) as process:
        try:
            wait_until(lambda: len(held) == 6)
            processes = family(process)
        finally:
            process.kill()
    assert len(processes) >= 6 * 2 + 3
    wait_until(lambda: not running(processes))
    assert list(scratch.iterdir()) != [] and " sandbox " not in Path("/proc/self/mountinfo").read_text()

    model.answer = answer
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    assert graded_on(run(sweep, tmp_path / "run")) == ["1\n2\n"] * 3 + ["3\n2\n"] * 3
    assert list(scratch.iterdir()) == []
    children = (one.info for one in psutil.process_iter(["ppid", "name"]))
    assert {"ppid": os.getpid(), "name": "bwrap"} not in children


def test_git_and_python_leave_the_same_files_again(tmp_path, model, monkeypatch):
    commit = "git init -q; git -c user.name=a -c user.email=a@b commit -q --allow-empty -m m; git log --format=%at%ct"
    sets = "python3 -S -c 'print(hash(\"a\"))' > f"
    monkeypatch.setitem(COMMANDS, "varies", [f"{sets}; {ANY}", commit])
    sweep, answer = sweep_on(model, {"use": suite_in(tmp_path), "limit": 1}), model.answer
    model.answer = lambda body: outage() if turn(body) == 2 else answer(body)
    run(sweep, tmp_path / "run")
    model.answer = answer
    (row,) = rows(run(sweep, tmp_path / "run"))
    assert (row["restarts"], shown(row)[1]) == (0, "2051222400" * 2)


VIEWS = """
    import base64
    from rollmill import Image, Sandbox, Suite, Task

    async def view(db) -> Image:
        return Image(base64.b64decode((await db.sandbox.run("base64 plot.png")).stdout))

    suite = Suite("s", sandbox=Sandbox(), tools=[view], tasks=[Task("t", "Go.", checks=[lambda db: (True, "seen")])])
"""


def test_an_image_that_a_program_made_is_shown_stored_and_regraded(tmp_path):
    script = f'echo {b64(picture(1))} | base64 -d > plot.png; "$PYTHON" -S {plain_program.__file__}'
    agent = {"command": ["sh", "-c", script], "mounts": [plain_program.__file__], "env": {"PYTHON": "{python}"}}
    with serving(FunctionModel(lambda body: "Done." if turn(body) else [("view", {})])) as model:
        sweep = sweep_on(model, write(tmp_path, suite=VIEWS), agent=agent)
        assert graded_on(run(sweep, tmp_path / "run")) == ["seen"]
        assert [file.read_bytes() for file in (tmp_path / "run/images").iterdir()] == [picture(1)]
        assert run(sweep | {"repeats": 2}, tmp_path / "run").complete
        assert graded_on(regrade(sweep, tmp_path / "run", tmp_path / "regraded"))[0] == "seen"
