"""A marker, given in every way that the docs allow, is used and is then found nowhere."""

import asyncio
import json
import os
import re
import sys

import pytest
from aiohttp import ClientSession, web

import rollmill
from rollmill.viewer.data.snapshot import SnapshotCache
from rollmill.viewer.server import serve
from rollmill_tasks.loader import load_suite, resolve_ref
from tests.support import token_server
from tests.support.counter import cli, serving, text_of
from tests.support.function_model import FunctionModel, rows, run, sweep_on, turn, write

MARK = "MARKER"
SUITE = '''
import os, structlog
from pydantic import SecretStr
from rollmill import Suite, Task

def suite(password: SecretStr, database: dict):
    secret = password.get_secret_value()

    def look(db) -> str:
        """Look."""
        structlog.get_logger().info("looking", secret=secret)
        return " ".join([secret, database["url"], os.environ.get("KEY", ""), os.environ.get("OPENAI_API_KEY", "")])

    def login(db, words: str) -> str:
        """Log in."""
        if "break" in words and os.environ.get("BROKEN"):
            raise ConnectionError(words)
        db["logins"][secret] = {"right": secret in words}
        return "ok"

    def grade(db):
        return db["logins"][secret]["right"]

    tasks = [Task(name, name, grade=grade) for name in ("plain", "break", "echo")]
    return Suite("s", system=f"Use {secret}.", state={"logins": {}}, tools=[look, login], tasks=tasks)
'''
AGENT = """
from rollmill_workers.agents.tool_calling import agent as usual

async def agent(trial, token: str):
    await trial.model.chat([{"role": "user", "content": "aside"}, {"role": "user", "content": token}])
    await usual(trial)
"""
VARIABLES = ("KEY", "PASSWORD", "DATABASE", "AGENT_TOKEN", "HEADER", "BODY", "QUERY", "ARGUMENT", "OPENAI_API_KEY")


class Echo(FunctionModel):
    """It repeats all that it is sent, in a tool call and in an error. A command's first key soon expires."""

    broken = True

    def __init__(self):
        super().__init__(None)
        self.seen = set()

    async def complete(self, request):
        body = await request.json()
        sent = [
            request.headers["Authorization"],
            request.headers["X-Team"],
            request.query["sig"],
            body["metadata"]["k"],
        ]
        self.seen.update(sent)
        if sent[0].endswith("-1") and turn(body):
            return web.json_response({"error": {"message": f"{sent[0]} has expired"}}, status=401)
        task = next(message["content"] for message in body["messages"] if message["role"] == "user")
        if task == "echo" and turn(body) == 2 and self.broken:
            return web.json_response({"error": {"message": f"Bad: {sent} {body['messages']}"}}, status=400)
        words = " ".join([task, *sent, body["messages"][-1]["content"]])
        said = words if task == "aside" else [[("look", {})], [("login", {"words": words})], "Done."][turn(body)]
        self.answer = lambda _: said
        return await super().complete(request)


def set_markers(monkeypatch, version):
    for name in VARIABLES:
        monkeypatch.setenv(name, f"{MARK}-{name}-{version}" + '/"\\é&' * (name == "PASSWORD"))


def leaks(text):
    return re.findall(f".{{,80}}{MARK}.{{,40}}", text)


async def pages_of(out):
    async with serve(SnapshotCache([str(out)]), 0) as url, ClientSession(raise_for_status=True) as session:
        trials = [f"/trial{form}?id={row['trial_id']}" for row in rows(rollmill.open(out)) for form in ("", ".json")]
        return [await (await session.get(url + page)).text() for page in ("/progress", "/task?task=echo", *trials)]


@pytest.fixture
def model():
    with serving(Echo()) as served:
        yield served


def sweep_for(folder, model, **endpoint):
    suite = {"use": write(folder, marked=SUITE), "password": "${PASSWORD}", "database": {"url": "x://u:${DATABASE}@h"}}
    agent = {"strategy": write(folder, marked_agent=AGENT), "options": {"token": "${AGENT_TOKEN}"}}
    sweep = sweep_on(model, suite, agent=agent | {"extra_body": {"metadata": {"k": "${BODY}"}}})
    sweep["endpoints"]["e"] |= {
        "base_url": model.url + "?sig=${QUERY}",
        "headers": {"X-Team": "t ${HEADER}"},
    } | endpoint
    return sweep


def test_replays_give_the_same_scores_and_pay_for_nothing_twice_even_with_new_secrets(tmp_path, model, monkeypatch):
    set_markers(monkeypatch, "first")
    monkeypatch.setenv("BROKEN", "1")
    sweep, out = sweep_for(tmp_path, model, api_key_env="KEY"), tmp_path / "runs/first"
    first = run(sweep, out)
    assert [row["task_id"] for row in rows(first, "errors")] == ["break", "echo"]
    assert model.seen == {
        f"Bearer {MARK}-KEY-first",
        f"t {MARK}-HEADER-first",
        f"{MARK}-QUERY-first",
        f"{MARK}-BODY-first",
    }
    assert leaks(text_of(out)) == [] and "[hidden:PASSWORD]" in rows(first)[0]["messages"]

    set_markers(monkeypatch, "second-and-longer")
    monkeypatch.delenv("BROKEN")
    model.broken, paid = False, len(model.requests)
    resumed = run(sweep, out)
    reused = run(sweep, tmp_path / "runs/reused", reuse=out)
    assert len(model.requests) - paid == 2
    shown = [cli("regrade", out, "--out", tmp_path / "runs/regraded")]
    for result in (resumed, reused, rollmill.open(tmp_path / "runs/regraded")):
        assert [(row["passed"], row["restarts"]) for row in rows(result)] == [(True, 0)] * 3
    assert MARK not in text_of(tmp_path / "runs") + repr([shown, asyncio.run(pages_of(out))])

    monkeypatch.delenv("HEADER")
    with pytest.raises(rollmill.InputError, match="HEADER is not set"):
        run(sweep, out)


def test_ray_workers_get_every_secret_and_a_new_key_from_the_driver(tmp_path, model, monkeypatch):
    set_markers(monkeypatch, "first")
    monkeypatch.delenv("KEY")
    # It fails on a Ray worker, and it prints another key each time.
    script = 'test -z "$RAY_JOB_ID" && echo >> runs && echo "$1-$(wc -l < runs)"'
    sweep = sweep_for(tmp_path, model, api_key_command=["sh", "-c", script, "-", "${ARGUMENT}"])
    sweep["run"]["workers"] = 2
    (tmp_path / "sweep.yaml").write_text(json.dumps(sweep))
    done = cli("run", tmp_path / "sweep.yaml", "--out", tmp_path / "out")
    assert "2 of 3 trials scored" in done.stderr and "Bad: ['Bearer [hidden]'" in done.stderr
    assert [row["passed"] for row in rows(rollmill.open(tmp_path / "out"))] == [True, True]
    assert (tmp_path / "runs").read_text() == "\n\n"
    stored = text_of(tmp_path / "out")
    assert "looking" in stored and leaks(stored + done.stdout + done.stderr) == []


def test_what_is_written_ahead_of_a_crash_holds_no_secret(tmp_path, model, monkeypatch):
    set_markers(monkeypatch, "first")
    sweep, written = sweep_for(tmp_path, model, api_key_env="KEY"), []
    answer = FunctionModel.complete

    async def looking(self, request):
        written.extend(path.read_bytes() for path in (tmp_path / "out/journal/recent").glob("*"))
        return await answer(self, request)

    monkeypatch.setattr(FunctionModel, "complete", looking)
    run(sweep, tmp_path / "out")
    assert b"[hidden:KEY]" in b"".join(written) and MARK.encode() not in b"".join(written)


def test_a_rehearsal_needs_no_key_and_stores_none(tmp_path, monkeypatch):
    def look(db) -> str:
        """Look."""
        return os.environ["KEY"]

    set_markers(monkeypatch, "first")
    suite = rollmill.Suite(
        "s", tools=[look], tasks=[rollmill.Task("t", "Go.", solution=[rollmill.call("look")], says="Done")]
    )
    endpoint = {"base_url": "http://127.0.0.1:1", "api_key_env": "KEY", "headers": {"X-Team": "${UNSET}"}}
    agent = {"model": "m", "extra_body": {"k": "${UNSET}"}}
    sweep = {"suites": [suite], "endpoints": {"e": endpoint}, "agent": agent, "run": {"workers": 0}}
    assert run(sweep, tmp_path, simulate=True).complete
    assert leaks(text_of(tmp_path)) == [] and "[hidden:KEY]" in text_of(tmp_path)


def test_an_mcp_server_gets_its_secrets_and_a_new_one_is_no_change(tmp_path, monkeypatch):
    write(
        tmp_path,
        server="""
        import os
        from mcp.server.mcpserver import MCPServer
        server = MCPServer("x")
        @server.tool()
        def look() -> str:
            return os.environ["OWN"] + " " + os.environ["KEY"]
        server.run()
    """,
    )
    (tmp_path / "t.jsonl").write_text('{"id": 1, "prompt": "Go.", "says": "first"}')
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    set_markers(monkeypatch, "first")
    options = {"task_file": str(tmp_path / "t.jsonl"), "command": [sys.executable, "server.py"], "pass_env": ["KEY"]}
    options["env"] = {"OWN": "${BODY}"}
    before = load_suite(resolve_ref("mcp", options)).identity()
    with serving(
        FunctionModel(lambda body: body["messages"][-1]["content"] if turn(body) else [("look", {})])
    ) as model:
        [row] = rows(run(sweep_on(model, {"use": "mcp", **options}), tmp_path / "out"))
    assert row["passed"] and "[hidden:BODY] [hidden:KEY]" in row["messages"]
    assert leaks(text_of(tmp_path / "out")) == []
    set_markers(monkeypatch, "second")
    assert load_suite(resolve_ref("mcp", options)).identity() == before


def test_a_feeds_groups_and_checkpoint_hold_no_secret(tmp_path, monkeypatch):
    set_markers(monkeypatch, "first")
    with serving(token_server.TokenServer()) as server:
        server.alter = lambda _, chunk: chunk["choices"][0]["delta"].update(reasoning=f"{MARK}-ARGUMENT-first")
        sweep = token_server.sweep_for(server, endpoint={"api_key_command": ["printenv", "ARGUMENT"]})
        with rollmill.Feed(sweep, out=tmp_path, group_size=2, drop_flat=False) as feed:
            shown = repr([next(feed), feed.borrow(), feed.state_dict()])
    assert "[hidden]" in text_of(tmp_path / "feed") and leaks(text_of(tmp_path) + shown) == []


@pytest.mark.parametrize("kept", [4000, 1 << 20])
def test_a_secret_where_a_programs_output_is_cut_leaves_no_part(tmp_path, monkeypatch, kept):
    monkeypatch.setenv("LONG", f"{'k3' * 20}{MARK}")
    script = f"printf %s $GIVEN >&2; printf %{kept - 10}s . >&2; exit 1"
    suite = rollmill.Suite("s", tasks=[rollmill.Task("t", "Go.", says="Done")])
    with serving(FunctionModel(None)) as model:
        agent = {"command": ["sh", "-c", script], "env": {"GIVEN": "${LONG}"}}
        [row] = rows(run(sweep_on(model, suite, agent=agent), tmp_path))
    assert row["stop_reason"] == "agent_error" and MARK not in text_of(tmp_path)
