import asyncio
import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from rollmill import Image, InfrastructureError, InputError, TrialContext, call
from rollmill_envs.content import as_content
from rollmill_tasks.loader import load_suite, resolve_ref
from tests.support.counter import wait_until
from tests.support.episodes import Scripted, play
from tests.support.pictures import picture
from tests.support.scripted_http import response, serving

SERVER = str(Path(__file__).with_name("notes_server.py"))
STDIO = {"command": ["{python}", SERVER]}
TASKS = """
- id: 1
  prompt: Note that the milk is out.
  init: {notes: {old: kept}}
  solution: [{tool: write, arguments: {key: milk, text: out}}]
- id: expect
  prompt: Write two notes.
  init: {notes: {old: kept}}
  expect: {notes.a: x, notes.b: y, notes.old: kept}
- id: golden
  prompt: Note the tea.
  init: {golden_test_case: {tool_interactions: [{tool: write, parameters: {key: tea, text: low}}]}}
- {id: function, prompt: Write anything., grade: has_a_note, rubrics: Was it polite?}
- {id: broken, prompt: Hi., init: {fail: true}, says: hi}
"""
IDLE = '{"id": 1, "prompt": "Hi.", "says": "Done"}'
MILK = call("write", key="milk", text="out")


@pytest.fixture(scope="module")
def url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = subprocess.Popen([sys.executable, SERVER, str(listener.fileno())], pass_fds=[listener.fileno()])
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        server.kill()
        server.wait()


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def load(text=TASKS, file="tasks.yaml", **options):
        (tmp_path / file).write_text(text, encoding="utf-8-sig", newline="\r\n")
        (tmp_path / "graders.py").write_text("def has_a_note(db):\n    return bool(db['notes'])\n")
        return load_suite(resolve_ref("mcp", {"task_file": file, "graders": "graders.py", **options}, tmp_path))

    return load


def assert_gone(pids):
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            wait_until(lambda pid=pid: psutil.Process(pid).status() == psutil.STATUS_ZOMBIE, 45)


async def test_trials_are_isolated_capped_and_torn_down(load, url):
    suite = load(url=url, max_sessions=3)
    plays = [[MILK, call("live")] if n % 2 else [call("live")] for n in range(6)]
    results = await asyncio.gather(*(play(suite, calls) for calls in plays))
    assert [grade.reward for _, grade in results] == [0, 1] * 3
    assert 1 < max(int(seen[-1].text) for seen, _ in results) <= 3
    assert [(d.table, d.key, d.kind) for d in results[0][1].differences] == [("notes", "milk", "missing_effect")]
    assert (await play(suite, [call("live")]))[0][0].text == "1"


async def test_the_other_ways_of_grading(load, url):
    suite = load(url=url, max_sessions=1)
    assert suite.info.needs == {"judge"}
    assert (await play(suite, [call("write", key="a", text="x")], task_id="expect"))[1].reward == 0.5
    assert (await play(suite, suite.describe("golden").solution, task_id="golden"))[1].passed
    _, grade = await play(suite, [call("write", key="tea", text="gone")], task_id="golden")
    assert (grade.reward, grade.differences[0].expected) == (0, "low")
    for verdict, reward in (("YES", 1), ("NO", 0)):
        assert (await play(suite, [MILK], task_id="function", judge=Scripted(verdict)))[1].reward == reward
    with pytest.raises(InfrastructureError, match="no such fixture"):
        await play(suite, task_id="broken")


async def test_the_agent_gets_error_texts_and_no_hidden_tool(load, url):
    suite = load(IDLE, "tasks.jsonl", url=url, tools=["write"])
    calls = [
        call("write", key="a", text=""),
        call("write", key="", text="x"),
        call("write"),
        call("__reserved__geteffects"),
        call("live"),
    ]
    seen, _ = await play(suite, calls)
    assert all(step.error for step in seen)
    assert "a note needs text" in seen[0].text
    assert [tool["function"]["name"] for tool in suite.prompt(None).tools] == ["write"]


async def test_a_task_and_a_tool_may_show_images(load, url, tmp_path):
    (tmp_path / "a.png").write_bytes(picture(0))
    (tmp_path / "junk.png").write_text("junk")
    suite, image = load("- {id: 1, prompt: Hi., images: a.png, says: Done}", url=url), Image(picture(0))
    env = suite.open("1", TrialContext(0))
    _, [opening] = await env.reset()
    assert opening["content"] == as_content(["Hi.", image]) and tmp_path / "a.png" in suite.info.sources
    assert (await env.call("show", {"path": str(tmp_path / "a.png")})).text == ["Here:", image]
    refused = await env.call("show", {"path": str(tmp_path / "junk.png")})
    assert refused.error and "is not a PNG" in refused.text
    await env.close()
    with pytest.raises(InputError, match=r"other.yaml:1: .*junk.png is not a PNG"):
        load("- {id: 1, images: junk.png, says: Done}", "other.yaml", url=url)


async def test_the_proxy_rules_are_those_of_model_endpoints(load, url, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    async with serving(response(502, b"")) as proxy:
        monkeypatch.setenv("ALL_PROXY", proxy.url)
        assert (await play(load(url=url), [MILK]))[1].passed and not proxy.requests
        with pytest.raises(InfrastructureError):
            await play(load(url="http://tools.invalid/mcp"))
    assert proxy.requests[0].target == "http://tools.invalid/mcp"
    monkeypatch.setenv("ALL_PROXY", "socks5://127.0.0.1:1")
    with pytest.raises(InfrastructureError, match="not an HTTP proxy"):
        await play(load(url="http://tools.invalid/mcp"))


async def test_an_http_outage_is_not_the_models_doing(load, url):
    env = load(IDLE, "tasks.jsonl", url=url).open("1", TrialContext(0))
    await env.reset()
    await env.call("go_down", {})
    with pytest.raises(InfrastructureError):
        await env.call("live", {})
    await env.close()


async def test_a_server_whose_sessions_share_state_is_caught(load, url):
    with pytest.raises(InfrastructureError, match=r"share state.*notes\.milk"):
        await play(load(url=f"{url}?shared=1"))


async def test_state_that_outlives_its_session_is_caught(load, url):
    task = "- {id: a, prompt: Hi., init: {keep: %s}, solution: [{tool: write, arguments: {key: jam, text: out}}]}"
    options = {"url": f"{url}?shared=1", "max_sessions": 1}
    with pytest.raises(InfrastructureError, match=r"share state.*notes\.jam"):
        await play(load(task % "true", "kept.yaml", **options))
    assert (await play(load(task % "false", **options), [call("write", key="jam", text="out")]))[1].passed


async def test_a_write_that_leaked_earlier_lets_no_idle_agent_pass(load, url, tmp_path):
    task = "- {id: a, prompt: Hi., init: {keep: true}, solution: [{tool: write, arguments: {key: ink, text: out}}]%s}"
    for _ in ("run", "resume"):
        with pytest.raises(InfrastructureError, match=r"share state.*notes\.ink"):
            await play(load(task % ", says: Done", url=f"{url}?shared=1"))
    shutil.rmtree(tmp_path / "cache")  # As on another machine.
    with pytest.raises(InfrastructureError, match="changes nothing, so an idle agent would pass"):
        await play(load(task % "", "elsewhere.yaml", url=f"{url}?shared=1"))


async def test_a_solution_may_only_read_where_the_reply_is_graded(load, url):
    assert (await play(load("- {id: a, prompt: Hi., solution: [{tool: live}], says: Done}", url=url)))[1].passed


async def test_a_tasks_data_keeps_its_numbers_and_dotted_keys(load, url):
    text = """
- id: 1.10
  prompt: Hi.
  init: {notes: {a@b.example: {id: 3}}}
  expect: {notes.a@b.example.id: 3}
  solution: [{tool: live, arguments: {id: 3}}]
  match_solution: false
"""
    suite = load(text, url=url)
    assert suite.describe("1.10").solution == (call("live", id=3),)
    assert (await play(suite))[1].passed


async def test_a_stdio_server_gets_no_keys_and_ends_with_its_trial(load, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "model-key")
    suite = load(**STDIO, env={"STORE": "{scratch}/db"}, max_sessions=1)
    seen, grade = await play(suite, [call("about"), call("write", key="a", text="x")], task_id="expect")
    about = json.loads(seen[0].text)
    assert grade.reward == 0.5
    assert "model-key" not in seen[0].text
    assert about["env"]["STORE"] == about["env"]["TMPDIR"] + "/db"
    assert not os.path.exists(about["env"]["TMPDIR"])
    assert_gone(about["pids"])


async def test_a_crash_is_an_error_that_quotes_the_log_without_secrets(load, monkeypatch):
    monkeypatch.setenv("NOTES_TOKEN", "hush-hush")
    with pytest.raises(InfrastructureError, match=r"out of ink \[hidden:NOTES_TOKEN\]"):
        await play(load(IDLE, "tasks.jsonl", **STDIO, pass_env=["NOTES_TOKEN"]), [call("crash")])


async def test_a_cancelled_trial_frees_its_slot(load, url):
    suite = load(IDLE, "tasks.jsonl", url=url, max_sessions=1)
    env = suite.open("1", TrialContext(0))
    await env.reset()
    waiting = asyncio.create_task(play(suite))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(env.call("wait", {"seconds": 0.5}), 0.05)
    assert not waiting.done()
    await env.close()
    assert (await waiting)[1].passed


def test_a_silent_server_times_out_and_dies_with_a_killed_worker(load, tmp_path):
    command = ["sh", "-c", "echo $$ > pid; exec sleep 60"]
    (pid := tmp_path / "pid").touch()
    limit = 0.15
    while not pid.read_text():  # it may be stopped before it has begun
        limit *= 2
        with pytest.raises(InputError, match=f"no answer in {limit:g} s"):
            load(command=command, timeout=limit).identity()
    assert_gone([int(pid.read_text())])
    pid.write_text("")
    options = {"task_file": "tasks.yaml", "graders": "graders.py", "command": command}
    script = f"from rollmill_tasks.loader import *; load_suite(resolve_ref('mcp', {options})).identity()"
    worker = subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"TMPDIR": str(tmp_path)})
    wait_until(lambda: pid.read_text() or worker.poll() is not None)
    worker.kill()
    worker.wait()
    assert_gone([int(pid.read_text())])


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (TASKS, {"url": None}, "either `command`"),
        (TASKS, {"url": None, "command": "no-such-program"}, "Check the mcp suite's command.*not found"),
        (TASKS, {"state_tool": "lives"}, "no tool 'lives'. Did you mean 'live'"),
        (TASKS, {"token_env": "NOT_SET_ANYWHERE"}, "not set"),
        (TASKS.replace("tool: write, arg", "tool: wirte, arg"), {}, "Did you mean 'write'"),
        (TASKS.replace("  expect:", "  expcet:"), {}, r"tasks.yaml:9: .*Did you mean 'expect'"),
        (TASKS.replace("id: golden", "id: 1"), {}, "'1' is used 2 times"),
        (TASKS.replace("has_a_note", "has_note"), {}, "Did you mean 'has_a_note'"),
        ("- {id: a, prompt: Hi.}", {}, "tasks.yaml:1.*nothing grades it"),
        (f"{IDLE}\n\n{{oops", {"file": "tasks.jsonl"}, "tasks.jsonl:3"),
    ],
)
def test_bad_input_is_refused_before_any_trial(load, url, text, options, message):
    with pytest.raises(InputError, match=message):
        load(text, **{"url": url} | options).identity()


def test_a_server_that_is_down_is_refused(load):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match=r"Check the mcp suite's url.*ConnectError"):
            load(url=f"http://127.0.0.1:{closed.getsockname()[1]}/mcp").identity()
