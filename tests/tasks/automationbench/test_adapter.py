import asyncio
import json
import random
import shutil
import sys

import pytest

import rollmill
from rollmill_envs.errors import InputError
from rollmill_envs.protocol import Ending, TrialContext
from rollmill_tasks.automationbench import suite
from tests.support.automationbench_fixture import write_checkout

pytest.importorskip("griffe", reason="needs the automationbench extra")
FINISHED = Ending("finished", [])


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield write_checkout(tmp_path_factory.mktemp("checkout"))


def start(checkout, toolset="limited_zapier", task="sales.add", seed=0, **options):
    return suite(checkout, toolset=toolset, **options).open(task, TrialContext(seed))


async def test_partial_credit_with_goals_apart_from_guardrails(checkout):
    environment = start(checkout)
    await environment.call("mail_add", {"email": "a", "tags": {}})
    assert (await environment.grade(FINISHED)).reward == 0.5
    await environment.call("mail_add", {"email": "b"})
    assert (await environment.grade(FINISHED)).passed
    await environment.call("mail_rename", {"email": "gone"})  # Not granted, but it runs upstream too.
    grade = await environment.grade(FINISHED)
    assert (grade.reward, grade.passed) == (2 / 3, False)
    verdicts = [(check.kind, check.passed) for check in grade.checks]
    assert verdicts == [("goal", True), ("goal", True), ("guardrail", False), ("ignored", False)]
    changes = [(change.table, change.field, change.kind) for change in grade.changes]
    assert changes == [("mail.members", "email", "changed"), *[("mail.members", "", "added")] * 2]


async def test_doing_nothing_can_earn_credit(checkout):
    grade = await start(checkout, task="hr.keep").grade(FINISHED)
    assert (grade.reward, grade.changes, [check.kind for check in grade.checks]) == (0.5, [], ["goal", "goal"])


@pytest.mark.parametrize(
    ("toolset", "names"),
    [
        ("api", ["api_search", "api_fetch"]),
        ("zapier", ["search_tools", "execute_tool"]),
        ("limited_zapier", ["mail_add"]),
    ],
)
async def test_each_toolset_shows_its_tools_without_the_world(checkout, toolset, names):
    prompt, opening = await start(checkout, toolset).reset()
    assert (prompt.system, opening) == (("Automate.",), [{"role": "user", "content": "sales.add"}])
    assert [tool["function"]["name"] for tool in prompt.tools] == names
    assert "world" not in json.dumps(prompt.tools)


async def test_errors_reach_the_model_as_upstream_words_them(checkout):
    environment = start(checkout, "api")
    refused = [(await environment.call("api_fetch", {"url": app})).error for app in ("mail", "mail_ads", "chat")]
    assert refused == [False, False, True]
    assert (await environment.call("mail_add", {})).text == "'mail_add'"
    assert (await environment.call("api_fetch", {})).text.startswith("api_fetch() missing 1 required")
    assert environment.reject("api_fetch", "[1]").text == "Expected tool arguments to be a dict, got list: [1]"
    assert environment.reject("api_fetch", "{").text.startswith("Expecting property name")


async def test_searching_leaves_the_checkout_alone(checkout):
    found = await start(checkout, "api").call("api_search", {"query": "member member ask"})
    assert json.loads(found.text) == ["ask model", "add member"]
    assert not list(checkout.rglob("index.txt"))
    capped = await start(checkout, "zapier", search_top_k=1).call("search_tools", {"query": "mail"})
    assert [tool["schema"]["required"] for tool in json.loads(capped.text)] == [["email", "tags"]]


async def test_no_tool_sees_a_key_or_gets_a_client(checkout, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    monkeypatch.setitem(sys.modules, "openai", None)
    environment = start(checkout)
    assert (await environment.call("chat_ask", {})).text == "stub"
    assert "none is connected" in (await environment.call("chat_ask", {"insist": True})).text


async def test_interleaved_trials_see_what_they_see_alone(checkout):
    bench, scheduling = suite(checkout, toolset="limited_zapier"), random.Random(0)

    async def play(seed):
        chance, environment, seen = random.Random(seed), bench.open("sales.add", TrialContext(seed)), []
        for _ in range(4):
            for _ in range(scheduling.randrange(3)):
                await asyncio.sleep(0)
            name = chance.choice(["mail_add", "mail_rename"])
            seen.append((await environment.call(name, {"email": chance.choice("abc")})).text)
        return seen, await environment.grade(FINISHED)

    state = random.getstate()
    together = await asyncio.gather(*map(play, range(200)))
    assert together == [await play(seed) for seed in range(200)]
    assert len({seen[0] for seen, _ in together}) == 200
    assert random.getstate() == state


async def test_time_advances_and_sets_have_one_order(checkout):
    environment = start(checkout)
    arguments = {"email": "a", "tags": "f e d c b a"}
    first, second = [json.loads((await environment.call("mail_add", arguments)).text) for _ in range(2)]
    assert "2026-08-03" < first["joined"] < second["joined"] < "2026-08-04"
    assert first["tags"] == list("abcdef")


async def test_a_checker_that_crashes_is_a_zero_only_after_an_ill_typed_write(checkout):
    environment = start(checkout)
    await environment.call("mail_rename", {"email": 5})
    grade = await environment.grade(FINISHED)
    assert (grade.reward, [check.name for check in grade.checks]) == (0, ["well_typed"])
    for email, crash in [("bug", AssertionError), ("typo", AttributeError)]:
        await environment.call("mail_rename", {"email": email})
        with pytest.raises(crash):
            await environment.grade(FINISHED)


async def test_searches_shrink_only_on_request_and_only_from_earlier_steps(checkout):
    def step(*names):
        calls = [{"id": name, "function": {"name": name}} for name in names]
        results = [{"role": "tool", "tool_call_id": name, "content": found} for name in names]
        return [{"role": "assistant", "content": None, "tool_calls": calls}, *results]

    environment = start(checkout, "zapier", shrink_searches=True)
    found = (await environment.call("search_tools", {"query": "mail"})).text
    assert environment.revise(step("search_tools")) is None
    history = step("search_tools") + step("search_tools", "execute_tool")
    contents = [message["content"] for message in environment.revise(history)]
    assert contents == [None, "[Previously found: mail_add, mail_rename]", None, found, found]
    assert start(checkout, "zapier").revise(history) is None


def test_selection_and_identity(checkout):
    assert suite(checkout).task_ids == ("sales.add", "hr.keep")
    assert suite(checkout / "automationbench", "all, simple").task_ids == ("sales.add", "hr.keep", "simple.add")
    assert suite(checkout, ["hr"]).identity() == suite(checkout).identity()
    assert suite(checkout, toolset="zapier").identity() != suite(checkout).identity()
    assert suite(checkout).info.notes[0] == "AutomationBench 1.0.5."
    with pytest.raises(InputError, match="Did you mean 'sales'"):
        suite(checkout, "sale")


def test_a_moved_copy_with_windows_line_ends_is_the_same_and_needs_no_extraction(checkout, tmp_path, monkeypatch):
    identity = suite(checkout).identity()
    for path in shutil.copytree(checkout, tmp_path / "vendor" / "src").rglob("*.py"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    monkeypatch.setattr(sys, "executable", "none")
    assert suite(tmp_path).identity() == identity


async def test_the_next_layout_loads_beside_this_one(checkout, tmp_path):
    for folder in (write_checkout(tmp_path, "1.0.6"), checkout):
        assert (await start(folder, task="hr.keep").grade(FINISHED)).reward == 0.5


def test_what_would_fail_later_is_refused_at_once(checkout, tmp_path):
    with pytest.raises(InputError, match="holds no automationbench"):
        suite(tmp_path)
    with pytest.raises(InputError, match=r"is AutomationBench 2\.0\. Check out 1\.0\.5 or 1\.0\.6"):
        suite(write_checkout(tmp_path, "2.0"))
    tools = write_checkout(tmp_path) / "automationbench/tools/__init__.py"
    tools.write_text(tools.read_text().replace("[mail_add, ", "["))
    with pytest.raises(InputError, match=r"task sales\.add needs the tool mail_add"):
        suite(tmp_path)


def test_toolsets_as_a_matrix_axis(checkout, tmp_path):
    sweep = {
        "suites": [{"use": "automationbench", "path": str(checkout)}],
        "agent": {"model": "any"},
        "matrix": {"suite.toolset": ["api", "zapier", "limited_zapier"]},
        "run": {"workers": 0},
    }
    rows = rollmill.run(sweep, out=tmp_path / "run", simulate=True).trials.to_table().to_pylist()
    assert len({row["arm"] for row in rows}) == 3
    assert sorted((row["task_id"], row["reward"]) for row in rows) == [("hr.keep", 0.5)] * 3 + [("sales.add", 0)] * 3
