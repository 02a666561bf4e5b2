"""What the simulated user and the judge are shown, and what becomes of their replies."""

import json
from dataclasses import replace
from zlib import crc32

import msgspec
import pytest
from yarl import URL

import rollmill
from rollmill import Suite, Task
from rollmill.cli.transcript import trial_lines
from rollmill.viewer.data.snapshot import SnapshotCache
from rollmill.viewer.pages.query import Query
from rollmill.viewer.server import respond
from rollmill_envs.protocol import Rules
from rollmill_workers.messages import Lease, Stored
from rollmill_workers.models.turn import Turn, Usage
from rollmill_workers.trial.episode import Episode
from rollmill_workers.trial.events import split_record
from rollmill_workers.trial.format1 import Format1Replay
from rollmill_workers.trial.offline import FixedReply
from rollmill_workers.trial.play import play
from rollmill_workers.trial.record_replay import RecordReplay
from rollmill_workers.trial.setup import Sampler, Setup
from tests.support.api_streams import chat_chunk, sse
from tests.support.scripted_http import serving, stream

pytestmark = pytest.mark.filterwarnings("ignore::rollmill.IncompleteRunWarning")


async def polite(judge):
    return await judge.ask("Polite?")


def suite_of(**task):
    return Suite("s", system="Never swear.", tasks=[Task("t", "Hi.", **task)])


async def run(out, suite, strategy="tool-calling", **scripts):
    """The row or the last error, and each role's requests. A role's last reply is repeated."""
    asked = {role: [] for role in scripts}

    def answer(request):
        role = request.body["model"]
        reply = scripts[role][min(len(asked[role]), len(scripts[role]) - 1)]
        asked[role].append(request.body)
        text, finish = (reply, "stop") if isinstance(reply, str) else reply
        usage = {"prompt_tokens": 100, "completion_tokens": 10}
        return stream(sse([chat_chunk({"content": text}, finish, usage=usage), "[DONE]"]))

    async with serving(answer) as server:
        sweep = {"suites": [{"use": suite}], "endpoints": {"e": {"base_url": f"{server.url}/v1"}}}
        sweep |= {role: {"model": role} for role in scripts} | {"run": {"workers": 0}}
        sweep["agent"]["strategy"] = strategy
        result = await rollmill.run_async(sweep, out=out, quiet=True)
    return (result.trials.to_table().to_pylist() or result.errors.to_table().to_pylist())[-1], asked


REACT = 'Thought:\nIt is 42.\nAction:\n{"name": "respond", "arguments": {"content": "41"}}'


@pytest.mark.parametrize(("strategy", "reply"), [("tool-calling", "<think>It is 42.</think>41"), ("react", REACT)])
async def test_everyone_hears_speech_alone(tmp_path, strategy, reply):
    suite = suite_of(user="You ask.", says=["41", "42"], grade=polite)
    user, judge = ["<think>Not ###STOP### yet.</think>Sure?", "###STOP###"], ["<think>\nYes\n</think>NO"]
    row, asked = await run(tmp_path, suite, strategy, agent=[reply], user=user, judge=judge)
    assert [check["passed"] for check in json.loads(row["grade"])["checks"]] == [True, False, False]
    assert row["steps"] == 2 and asked["agent"][1]["messages"][-2]["content"] == reply
    heard = json.dumps([request["messages"] for request in asked["user"] + asked["judge"]])
    assert "42" not in heard and "Not ###" not in heard
    assert "Never swear." in asked["judge"][0]["messages"][-1]["content"]


async def test_the_judges_reply_is_stored_and_shown(tmp_path):
    row, _ = await run(tmp_path, suite_of(grade=polite), agent=["Hello."], judge=["It <b>greeted</b>.\nVERDICT: YES"])
    assert json.loads(row["grade"])["judge"] == [{"question": "Polite?", "reply": "It <b>greeted</b>.\nVERDICT: YES"}]
    assert "    It <b>greeted</b>." in [line for line, _ in trial_lines(row, [])]
    url = URL("/trial").with_query(id=row["trial_id"])
    assert "It &lt;b&gt;greeted" in respond(SnapshotCache([str(tmp_path)]), Query(url.path, url.query)).text


USELESS = ["", " \n", "<think>Yes</think>", ("Yes", "length"), ("Yes", "content_filter")]


@pytest.mark.parametrize("useless", USELESS)
async def test_useless_replies_are_asked_for_again_on_the_record(tmp_path, useless):
    suite = suite_of(user="You ask.", grade=polite)
    scripts = {"user": [useless, "###STOP###"], "judge": [useless, "It was not a YES", "NO", "YES"]}
    row, asked = await run(tmp_path, suite, agent=["Hello."], **scripts)
    assert (row["passed"], row["steps"], json.loads(row["user_turns"])) == (False, 1, ["###STOP###"])
    assert (row["user_input_tokens"], row["judge_input_tokens"]) == (200, 300)
    assert [len({request["seed"] for request in asked[role]}) for role in scripts] == [2, 3]
    assert len(split_record(row["record"])) == 9


@pytest.mark.parametrize(("role", "useless"), [("user", ""), ("judge", ("YES", "length")), ("judge", "Perhaps.")])
async def test_three_useless_replies_are_an_error_and_a_resume_draws_anew(tmp_path, role, useless):
    suite = suite_of(user="You ask.", grade=polite)
    fine = {"agent": ["Hello."], "user": ["###STOP###"], "judge": ["YES"]}
    error, before = await run(tmp_path, suite, **fine | {role: [useless]})
    row, after = await run(tmp_path, suite, **fine)
    assert "reward" not in error and row["passed"] and not after["agent"]
    seeds = [request["seed"] for request in before[role] + after[role]]
    assert len(set(seeds)) == len(seeds) == row[f"{role}_input_tokens"] / 100
    assert len(before[role]) % 3 == 0 and len(after[role]) == 1


async def test_a_benchmark_may_declare_that_it_uses_partial_replies(tmp_path):
    suite = suite_of(user="You ask.", grade=polite)
    suite.info = replace(suite.info, rules=Rules(use_partial_helper_replies=True))
    row, _ = await run(tmp_path, suite, agent=["Hello."], user=["", "###STOP###"], judge=[("Yes, it", "length")])
    assert (row["passed"], json.loads(row["user_turns"])) == (True, ["", "###STOP###"])


async def one_reply(trial):
    return (await trial.model.chat(trial.messages))["content"]


async def replayed(replay_of, judge):
    samplers = {"agent": Sampler(FixedReply("Hello.")), "judge": Sampler(judge, digest=1)}
    episode = Episode(Setup(suite_of(grade=polite), one_reply, samplers), Lease("0" * 32, 0, "t", "", 0, 0), replay_of)
    return (await play(episode))[1], episode.record.events


async def test_a_regrade_passes_over_useless_replies_and_asks_nothing():
    class Hesitant(FixedReply):
        async def reply(self, chat, caller):
            return Turn("YES" if caller.calls else "Hm.", [], "stop", Usage())

    grade, events = await replayed(None, Hesitant(""))
    stored = Stored("regrade", list(map(msgspec.msgpack.encode, events)))
    assert grade.passed and await replayed(RecordReplay(stored), FixedReply("NO")) == (grade, events)


@pytest.mark.parametrize(("journaled", "passed"), [("YES", True), ("It was not a YES", False)])
async def test_a_verdict_in_a_journal_of_format_1_stands_if_it_can_be_read(journaled, passed):
    conversation = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello."}]
    question = f"Conversation:\n{json.dumps(conversation)}\n\nQuestion: Polite?"
    entries = [("agent", "Hi.", "Hello."), ("judge", question, journaled)]
    journal = [[role, crc32(seen.encode()), Turn(text, [], "stop", Usage())] for role, seen, text in entries]
    grade, _ = await replayed(
        Format1Replay(Stored("resume", list(map(msgspec.msgpack.encode, journal)))), FixedReply("NO")
    )
    assert grade.passed == passed
