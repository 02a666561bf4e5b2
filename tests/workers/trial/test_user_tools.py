"""A simulated user with tools of its own."""

import json

import pytest
from yarl import URL

import rollmill
from rollmill import Suite, Task, call
from rollmill.cli.transcript import trial_lines
from rollmill.runtime.audit import audit_task
from rollmill.viewer.data.snapshot import SnapshotCache
from rollmill.viewer.pages.query import Query
from rollmill.viewer.server import respond
from rollmill_envs import secret_filter
from rollmill_envs.errors import InputError
from tests.support.api_streams import chat_chunk, sse
from tests.support.scripted_http import serving, stream

pytestmark = pytest.mark.filterwarnings("ignore::rollmill.IncompleteRunWarning")


def enable_roaming(db):
    db["phone"]["p"]["roaming"] = True


def restart(db):
    db["phone"]["p"]["signal"] = db["phone"]["p"]["roaming"]
    return "<b>bars</b>" if db["phone"]["p"]["signal"] else "no bars"


def phone_suite(**task):
    task = {"user": "No signal.", "user_tools": [restart], "solution": [call("enable_roaming"), call("restart")]} | task
    state = {"phone": {"p": {"roaming": False, "signal": False}}}
    return Suite("s", system="Help.", state=state, tools=[enable_roaming], tasks=[Task("t", **task)])


async def run(out, suite=None, **scripts):
    """A reply is words, or a tool's name and arguments. A role's last reply is repeated."""
    asked = {role: [] for role in scripts}

    def answer(request):
        role = request.body["model"]
        reply = scripts[role][min(len(asked[role]), len(scripts[role]) - 1)]
        asked[role].append(request.body)
        if isinstance(reply, str):
            return stream(sse([chat_chunk({"content": reply}, "stop"), "[DONE]"]))
        made = {"index": 0, "id": f"c{len(asked[role])}", "function": {"name": reply[0], "arguments": reply[1]}}
        return stream(sse([chat_chunk({"tool_calls": [made]}, "tool_calls"), "[DONE]"]))

    async with serving(answer) as server:
        sweep = {"suites": [{"use": suite or phone_suite()}], "endpoints": {"e": {"base_url": f"{server.url}/v1"}}}
        sweep |= {role: {"model": role} for role in scripts} | {"run": {"workers": 0}}
        result = await rollmill.run_async(sweep, out=out, quiet=True)
    return (result.trials.to_table().to_pylist() or result.errors.to_table().to_pylist())[-1], asked


RESTART, ROAM = ("restart", "{}"), ("enable_roaming", "{}")


async def test_each_side_has_its_own_tools_and_sees_only_its_own_calls(tmp_path):
    user = [RESTART, "Help!", ROAM, ("restart", "[1"), RESTART, "It works.", "###STOP###"]
    row, asked = await run(tmp_path / "run", user=user, agent=[RESTART, ROAM, "Restart it.", "Good."])

    assert (row["passed"], row["tool_calls"], row["tool_errors"]) == (True, 2, 1)
    offered = {role: {tool["function"]["name"] for body in asked[role] for tool in body["tools"]} for role in asked}
    assert offered == {"user": {"restart"}, "agent": {"enable_roaming"}}
    assert "bars" not in json.dumps(asked["agent"]) + row["messages"]
    heard = [message["content"] for message in asked["user"][-1]["messages"] if message["role"] == "tool"]
    assert len(heard) == 4 and heard[::3] == ["no bars", "<b>bars</b>"]
    messages = json.loads(row["messages"])
    assert [(c["name"], c["error"], messages[c["message"]]["content"]) for c in json.loads(row["user_calls"])] == [
        ("restart", False, "Help!"),
        ("enable_roaming", True, "It works."),
        ("restart", True, "It works."),
        ("restart", False, "It works."),
    ]
    shown = "\n".join(text for text, _ in trial_lines(row, []))
    assert shown.index("Restart it.") < shown.index("<b>bars</b>") < shown.index("It works.")
    query = Query("/trial", URL().with_query(id=row["trial_id"]).query)
    page = respond(SnapshotCache([str(tmp_path / "run")]), query).text
    assert "unseen by the agent" in page and "&lt;b&gt;bars" in page


async def test_a_user_who_never_speaks_is_an_error_and_a_resume_goes_on_from_its_calls(tmp_path):
    row, _ = await run(tmp_path / "run", user=["Help!", RESTART], agent=[ROAM, "Restart it."])
    assert "still calls tools" in row["error"] and len(json.loads(row["user_calls"])) == 30

    row, asked = await run(tmp_path / "run", user=["###STOP###"], agent=["unused"])
    assert (row["passed"], row["restarts"], len(json.loads(row["user_calls"]))) == (True, 0, 30)
    assert (len(asked["user"]), asked["agent"]) == (1, [])


async def test_a_bug_in_a_users_tool_is_reported_like_one_in_the_agents(tmp_path):
    def check_sim(db):
        return db["phone"]["p"]["sim"]

    suite = phone_suite(user_tools=[restart, check_sim])
    user = ["Help!", ("check_sim", "{}"), ROAM, "###STOP###"]
    row, _ = await run(tmp_path / "run", suite, user=user, agent=["Check the SIM."])
    assert (row["tool_exceptions"], row["symptom"]) == (["check_sim: KeyError"], None)
    assert rollmill.open(tmp_path / "run").report().arms[0].tool_exceptions == {"check_sim": {"KeyError": 1}}


async def test_the_audit_has_the_user_make_its_part_of_the_solution():
    found = await audit_task(phone_suite(), "t")
    assert (found.solution_passes, found.noop_passes, found.error) == (True, False, None)


@pytest.mark.parametrize("strategy", ["tool-calling", "react"])
async def test_the_simulated_model_plays_both_sides(tmp_path, strategy):
    (tmp_path / "suite.py").write_text(f"from {__name__} import phone_suite\nsuite = phone_suite()")
    sweep = {"suites": [{"use": str(tmp_path / "suite.py")}], "user": {"model": "u"}, "run": {"workers": 0}}
    sweep |= {"agent": {"model": "large", "strategy": strategy}, "repeats": 20}
    result = await rollmill.run_async(sweep, out=tmp_path / "run", simulate=True, quiet=True)
    passed = [row for row in result.trials.to_table().to_pylist() if row["passed"]]
    assert passed and all(json.loads(row["user_calls"])[-1]["result"] == "<b>bars</b>" for row in passed)


def test_tools_without_a_user_are_refused():
    with pytest.raises(InputError, match="user_tools, but no `user`"):
        phone_suite(user=None, prompt="Hi.")


async def test_a_secret_in_the_users_instructions_is_not_stored(tmp_path, monkeypatch):
    monkeypatch.setattr(secret_filter, "_filter", secret_filter._Filter({}))
    monkeypatch.setenv("OPENAI_API_KEY", secret := "sk-7f3a9c1e5b2d4680aa")
    row, _ = await run(
        tmp_path, phone_suite(user=f"Your key is {secret}."), user=["Help!", "###STOP###"], agent=["Hm."]
    )
    assert row["user_instructions"].startswith("Your key is ") and secret not in str(row)
