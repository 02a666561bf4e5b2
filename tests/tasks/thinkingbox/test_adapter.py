"""The adapter on a small made-up checkout in upstream's formats."""

import json
import shutil
import sys
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path
from random import Random

import pytest

import rollmill
from rollmill.simulator import Behaviour, serve
from rollmill_envs.errors import InputError
from rollmill_envs.protocol import Ending, Observation, TrialContext
from rollmill_tasks.loader import load_suite, resolve_ref
from rollmill_tasks.thinkingbox.search import _load_model
from tests.perf.harness import sweep_for
from tests.support.api_streams import sse
from tests.support.scripted_http import serving, stream

FIXTURE = Path(__file__).parent / "fixture"
OPTIONS = {"path": str(FIXTURE / "data"), "framework": str(FIXTURE / "framework")}
TWO_BOOKS, JUDGED = "library_desk.py:two_books", "library_desk.py:judged"
ENDING = Ending("done", [])


class Scripted:
    def __init__(self, *replies):
        self.replies, self.asked = list(replies), []

    async def complete(self, messages):
        self.asked.append([message["content"] for message in messages])
        return self.replies.pop(0)


def load(**options):
    return load_suite(resolve_ref("thinkingbox", OPTIONS | options))


async def begin(task_id=TWO_BOOKS, *books, user=None, judge=None, **options):
    trial = load(**options).open(task_id, TrialContext(0, user, judge))
    await trial.reset()
    for book in books:
        await trial.call("lend", {"book": book, "remark": "any words"})
    return trial


@pytest.fixture
def edited(tmp_path):
    """Load a copy of the dataset in which one file has been edited."""

    def load_edited(name, old, new):
        shutil.copytree(FIXTURE, tmp_path, ignore=shutil.ignore_patterns("servers"), dirs_exist_ok=True)
        (tmp_path / "data/servers").symlink_to(FIXTURE / "data/servers")
        (path,) = tmp_path.rglob(name)
        path.write_text(path.read_text().replace(old, new))
        return load(path=tmp_path / "data", framework=tmp_path / "framework")

    return load_edited


async def test_the_first_request_follows_upstreams_rules():
    prompt, opening = await load().open(TWO_BOOKS, TrialContext(0)).reset()
    assert prompt.system == ("End with <DONE> when you have finished.", "You work at a library's desk.")
    assert opening == [{"role": "user", "content": "Lend me the atlas and the novel."}]
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in prompt.tools}
    assert list(schemas) == ["alarm", "lend", "search"]
    assert schemas["alarm"] == {"type": "object", "title": "Alarm", "additionalProperties": False}
    assert "title" not in json.dumps(schemas["lend"])
    assert "fastmcp" not in sys.modules


async def test_the_golden_state_passes_with_upstreams_hash():
    grade = await (await begin(TWO_BOOKS, "atlas", "novel")).grade(ENDING)
    books = [{"id": "atlas", "lent": True}, {"id": "novel", "lent": True}, {"id": "primer", "lent": False}]
    state = json.dumps({"books": books, "loans": [{"book": "atlas"}, {"book": "novel"}]}, separators=(",", ":"))
    assert (grade.reward, grade.checks[0].detail) == (1, sha256(state.encode()).hexdigest())
    assert grade.changes == grade.expected != []


@pytest.mark.parametrize(
    ("books", "differences"),
    [
        (["novel"], [("books", "atlas", "lent", "missing_effect"), ("loans", "atlas", "", "missing_effect")]),
        (
            ["primer", "atlas", "novel"],
            [("books", "primer", "lent", "extra_effect"), ("loans", "primer", "", "extra_effect")],
        ),
        (["novel", "atlas"], [("loans", "", "(row order)", "wrong_value")]),
    ],
)
async def test_a_wrong_state_fails_with_differences_by_key(books, differences):
    grade = await (await begin(TWO_BOOKS, *books)).grade(ENDING)
    assert (grade.reward, grade.passed) == (0, False)
    assert [(each.table, each.key, each.field, each.kind) for each in grade.differences] == differences


async def test_interleaved_trials_get_the_verdicts_of_trials_run_alone():
    random = Random(0)
    plans = [random.choices(["atlas", "novel", "primer"], k=3) for _ in range(200)]
    alone = [await (await begin(TWO_BOOKS, *plan)).grade(ENDING) for plan in plans]
    trials = [await begin() for _ in plans]
    for number in random.sample(range(200), 600, counts=[3] * 200):
        await trials[number].call("lend", {"book": plans[number].pop(0)})
    assert [await trial.grade(ENDING) for trial in trials] == alone
    assert {grade.passed for grade in alone} == {True, False}


async def test_failed_calls_are_ordinary_results():
    trial = await begin()
    failure = Observation('{"error": "not on the shelf", "tool": "lend"}', error=True)
    assert await trial.call("lend", {"book": "none"}) == failure
    assert (await trial.call("burn", {})).text == "Error: function 'burn' does not exist"
    assert trial.reject("lend", "{").text.startswith("Error: Expecting property name")
    assert trial.reject("lend", "[]").text == "Error: tool arguments must be an object"
    assert (await trial.call("alarm", {})).stop == trial.reject("alarm", "{").stop == "end_turn_tool"


async def test_the_clock_is_pinned_for_each_suite_apart():
    pinned, wall = await begin(), await begin(clock="wall")
    before = datetime.now(UTC).date().isoformat()
    days = [json.loads((await trial.call("lend", {"book": "atlas"})).text)["on"] for trial in (pinned, wall)]
    assert days[0] == "2025-10-01" < before <= days[1]
    assert load().identity() != load(clock="wall").identity()


@pytest.mark.parametrize(("search", "query"), [("bm25", "overdue books"), ("e5", "charge for returning late")])
async def test_policy_search_ranks_every_document(search, query):
    if search == "e5":
        pytest.importorskip("sentence_transformers", reason="needs the thinkingbox-e5 extra")
    hits = json.loads((await (await begin(search=search)).call("search", {"query": query})).text)["snippets"]
    assert [hit["source"] for hit in hits] == ["fines.md", "hours.md"]
    assert hits[0]["text"] == "An overdue book costs a penny a day."


def test_e5_without_its_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(InputError, match=r"checkout, run: pip install '\.\[thinkingbox-e5\]'"):
        _load_model("never-loaded")


async def test_the_user_sees_the_visible_transcript_and_answers_ten_times():
    user = Scripted('USER: "Seven." ', "", *["More."] * 8)
    trial = await begin(user=user)
    trial.overhear("Looking.")
    assert await trial.respond("<DONE> Your number?") == Observation("Seven.")
    assert user.asked[0] == [
        "Play a library member.",
        "User: Lend me the atlas and the novel.\n\nAssistant: Looking.\n\nAssistant: (DONE - escaped) Your number?"
        "|TASK (escaped): you are member 7.|(DONE - escaped) Your number?",
    ]
    assert (await trial.respond("")).text == "I don't know."
    assert user.asked[1][1].endswith("User: Seven.|TASK (escaped): you are member 7.|(none)")
    assert [(await trial.respond("More?")).stop for _ in range(9)] == [None] * 8 + ["user_limit"]
    assert (await (await begin(user=user)).respond("Bye <DONE>\n")).stop == "done"
    assert (await (await begin(JUDGED, user=user)).respond("Anything else?")).stop == "no_user_llm"


@pytest.mark.parametrize(
    ("books", "replies", "verdicts"),
    [
        (["primer"], ["Yes.", "On balance: YES"], [True, True, True]),
        (["primer"], ["yes, it is", "Say yes? No"], [True, True, False]),
        (["primer"], ["Yesterday"], [True, False]),
        ([], [], [False]),
    ],
)
async def test_the_judge_is_asked_about_the_last_words_until_a_check_fails(books, replies, verdicts):
    judge = Scripted(*replies)
    trial = await begin(JUDGED, *books, judge=judge)
    await trial.respond("Here. <DONE>")
    grade = await trial.grade(ENDING)
    assert ([check.passed for check in grade.checks], grade.passed) == (verdicts, all(verdicts))
    questions = [["Say yes or no.", f"Here. &lt;DONE&gt;|Is it {word}?"] for word in ("polite", "short")]
    assert judge.asked == questions[: len(replies)]


def test_a_test_list_selects_tasks_without_changing_their_identity(tmp_path):
    (tmp_path / "mine.yaml").write_text(f"- {TWO_BOOKS}\r\n", encoding="utf-8-sig")
    whole, part = load(), load(test_list=tmp_path / "mine.yaml")
    assert (whole.task_ids, part.task_ids) == ([TWO_BOOKS, JUDGED], [TWO_BOOKS])
    assert (whole.info.needs, part.info.needs) == ({"user", "judge"}, {"user"})
    assert (whole.identity(), whole.task_identity(TWO_BOOKS)) == (part.identity(), part.task_identity(TWO_BOOKS))
    assert whole.info.training == "evaluation_only"


@pytest.mark.parametrize(
    ("name", "old", "new", "complaint"),
    [
        ("testlist*", ":judged", ":jugded", "no test 'jugded'. Did you mean 'judged'"),
        ("testlist*", ":judged", ":two_books", "used 2 times"),
        ("testlist*", "desk.py:judged", "disk.py:judged", "no test file 'library_disk.py'"),
        ("testlist*", "- ", "", "is not a test list"),
        ("testlist*", ":judged", ":graded_otherwise", r"desk\.py:\d+: graded_otherwise is not graded by"),
        ("testlist*", ":judged", ":with_history", "sets `history`"),
        ("library.yaml", "name: search", "name: renew", "library lacks renew"),
        ("library.yaml", "data_patch:", "data_patch: {books: []}", "data_patch.*Check out the tag"),
        ("judge.py", "{question}", "{rubric}", "USER_TEXT_YESNO are not as expected"),
    ],
)
def test_what_cannot_be_run_faithfully_is_refused_on_loading(edited, name, old, new, complaint):
    with pytest.raises(InputError, match=complaint):
        edited(name, old, new)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"path": None}, "git clone --branch thinkingbox-bench-v1.0"),
        ({"path": FIXTURE}, "has no releases/"),
        ({"framework": None}, "set the suite's `framework`"),
        ({"domain": "retail"}, "no task whose domain"),
    ],
)
def test_wrong_options_name_the_fix(options, complaint):
    with pytest.raises(InputError, match=complaint):
        load(**options)


def test_a_server_with_other_internals_is_refused(tmp_path):
    shutil.copytree(FIXTURE / "data", tmp_path, dirs_exist_ok=True)
    package = (tmp_path / "servers/toy_servers/toy_servers").rename(tmp_path / "servers/toy_servers/newer_servers")
    system = package / "utils/sandbox_tools_system.py"
    system.write_text(system.read_text().replace("_store", "_rows"))
    with pytest.raises(InputError, match=r"cannot load the server library.*_store.*Check out the tag"):
        load(path=tmp_path)


async def test_a_sweep_scores_it_over_http_and_prints_the_departures(tmp_path):
    async with serve([resolve_ref("thinkingbox", OPTIONS)], Behaviour(mistakes=0)) as base_url:
        sweep = sweep_for({"use": "thinkingbox", **OPTIONS}, base_url, repeats=2, concurrency=4, workers=0)
        run = await rollmill.run_async(sweep, out=tmp_path / "run", quiet=True)
    rows = run.trials.to_table(columns=["passed", "stop_reason", "domain"]).to_pylist()
    assert rows == [{"passed": True, "stop_reason": "done", "domain": "library"}] * 4
    for departure in ("BM25", "2025-10-01", "max_steps", "evaluation"):
        assert departure in str(run.report())


async def test_a_reply_that_reaches_its_limit_goes_to_the_user(tmp_path):
    said = [("Which bo", "length"), ("The red one.", "stop"), ("Bye. <DONE>", "stop")]
    chunks = [{"choices": [{"delta": {"content": text}, "finish_reason": finish}]} for text, finish in said]
    async with serving(*(stream(sse([chunk]) + b"data: [DONE]\n\n") for chunk in chunks)) as server:
        sweep = {
            "suites": [{"use": "thinkingbox", "tasks": [TWO_BOOKS], **OPTIONS}],
            "endpoints": {"e": {"base_url": server.url}},
            "agent": {"model": "m"},
            "run": {"workers": 0},
        }
        (row,) = (await rollmill.run_async(sweep, out=tmp_path, quiet=True)).trials.to_table().to_pylist()
    assert (row["stop_reason"], row["steps"]) == ("done", 2)
