"""Our side of tau2-bench, on a made-up checkout."""

import json
import math
import sys
from collections import defaultdict
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from aiohttp.test_utils import TestServer
from pydantic import BaseModel
from typer.testing import CliRunner

import rollmill
from rollmill.cli.data import command
from rollmill.interchange.exporting import Export
from rollmill.interchange.importing import import_files
from rollmill.runtime.audit import audit_task
from rollmill.store.reader import StoredRun
from rollmill_envs.errors import InputError, UnusableReply
from rollmill_tasks.tau2_bench import suite
from rollmill_tasks.tau2_bench.bm25 import BM25Okapi
from rollmill_tasks.tau2_bench.judge import read_verdict, verdicts
from rollmill_tasks.tau2_bench.task import Task
from rollmill_tasks.tau2_bench.world import Tables
from rollmill_workers.models.apis.schemas import adapted
from tests.support.function_model import rows
from tests.tasks.tau2_bench.comparison import scripted_model, sweep_of

pytestmark = pytest.mark.filterwarnings("ignore::rollmill.IncompleteRunWarning")

FIX, STOP = "[fix]a|b", "###STOP###"
MET, UNMET = verdicts(["Is polite.", "Is brief."])


def calls(*names, text=None):
    return [text, [[name, {}] for name in names]]


def script(task, agent=(), user=("Help!",), then=("Anything else?", STOP), judge=MET):
    def replies(given):
        return [[reply, []] if isinstance(reply, str) else reply for reply in given]

    played = {"domain": "telecom", "retrieval": "bm25", "task": task, "agent": replies(agent), "user": replies(user)}
    return played | {"judge": judge, "then": {"agent": replies(then[:1]), "user": replies(then[1:])}}


async def run(checkout, *scripts, **keys):
    """The scripts are repeats of one task. Gives the run, and the roles that each trial asked."""
    scripts, requests = [each | {"repeat": at} for at, each in enumerate(scripts)], defaultdict(list)
    async with TestServer(scripted_model(scripts, requests)) as server:
        sweep = sweep_of(checkout, scripts, server.port)
        result = await rollmill.run_async(sweep | keys, out=checkout.parent / "run", quiet=True)
    return result, [[role for role, _ in requests[each["task"], each["repeat"]]] for each in scripts]


def outcomes(result):
    return [(row["reward"], row["stop_reason"]) for row in rows(result)]


SOLVED = script(FIX, [calls("peek", "allow", text="It costs 1,000."), "Restart."], ["Help!", calls("restart"), STOP])


async def test_both_sides_act_and_only_the_writing_calls_are_graded(made_up):
    too_early = script(FIX, [calls("allow"), "1000"], [calls("restart"), "Help!"])
    unsaid = script(FIX, [calls("allow"), "Restart."], ["It costs 1000?", calls("restart"), "###TRANSFER###"])
    result, _ = await run(made_up, SOLVED, too_early, unsaid)
    assert outcomes(result) == [(1, "user_stop"), (0, "user_stop"), (0, "user_stop")]
    solved = rows(result)[0]
    system, greeting, *_ = json.loads(solved["messages"])
    assert (system["content"], greeting["content"]) == ("Help.\n<policy>\nBe kind.\n</policy>", "Hello.")
    assert (solved["steps"], solved["tool_calls"]) == (2, 2) and "restart" not in solved["messages"]
    assert [(call["name"], call["result"]) for call in json.loads(solved["user_calls"])] == [("restart", "True")]
    assert "litellm" not in sys.modules and "tau2" not in sys.modules


async def test_the_limits_count_both_sides_and_wait_for_the_end_of_a_batch(made_up):
    result, asked = await run(
        made_up,
        script("refuse", [calls(*["nothing"] * 5)], [calls(*["nothing"] * 4), "Help!"]),
        script("refuse", [calls(*["nothing"] * 6, "peek")], [calls(*["nothing"] * 4), "Help!"]),
        script("refuse", [calls("peek", "peek")] * 98),  # the goodbye is step 199
        script("refuse", [calls("peek", "peek")] * 99),
        script("refuse", then=["Restart.", calls("restart")]),
    )
    assert outcomes(result) == [(1, "user_stop"), (0, "too_many_errors"), (1, "user_stop"), *[(0, "max_steps")] * 2]
    assert rows(result)[1]["tool_calls"] == 7
    assert [(each.count("agent"), each.count("user")) for each in asked[2:]] == [(99, 2), (100, 1), (1, 100)]


async def test_an_episode_that_the_user_ends_at_once_costs_the_agent_no_call(made_up):
    result, asked = await run(made_up, script("refuse", user=[STOP]), script("refuse", user=[calls(*["nothing"] * 10)]))
    assert outcomes(result) == [(1, "user_stop"), (0, "too_many_errors")] and asked == [["user"]] * 2


async def test_the_agents_broken_replies_score_0_and_a_helpers_are_errors(made_up):
    result, asked = await run(
        made_up,
        script("judged"),
        script("judged", judge=UNMET),
        script("judged", [" "]),
        script("judged", [[None, [["peek", [1]]]]]),
        script("judged", judge="Yes"),
        script("judged", user=["Help!", ""]),
        script("judged", user=["Help!", [None, [["restart", [1]]]]]),
    )
    assert outcomes(result) == [(1, "user_stop"), (0, "user_stop"), (0, "empty_reply"), (0, "bad_arguments")]
    assert {row["repeat"] for row in rows(result, "errors")} == {4, 5, 6}
    assert [each.count("judge") for each in asked[:4]] == [1, 1, 0, 0]


@pytest.mark.parametrize("user", [["Help!", calls("restart"), STOP], [calls("restart"), STOP]])
async def test_a_resume_replays_generated_ids_and_the_users_calls(made_up, user):
    scripts = [script("judged", [calls("peek"), "Restart."], user, judge="?")]
    scripts[0]["repeat"], requests = 0, defaultdict(list)
    async with TestServer(scripted_model(scripts, requests)) as server:
        again = partial(rollmill.run_async, sweep_of(made_up, scripts, server.port), out=made_up.parent / "run")
        failed = rows(await again(quiet=True), "errors")[-1]
        scripts[0]["judge"] = MET
        requests.clear()
        [row] = rows(await again(quiet=True))
    assert (row["passed"], row["restarts"], row["messages"]) == (True, 0, failed["messages"])
    assert [role for role, _ in requests["judged", 0]] == ["judge"]


async def test_a_bad_reply_does_not_take_back_an_earlier_one_in_the_same_words(made_up):
    broken = ["Yes", [["restart", [1]]]]
    scripts = [script("judged", ["Sure?"], ["Yes", STOP], judge="Yes"), script("judged", ["Sure?"], ["Yes", broken])]
    scripts, requests = [each | {"repeat": at} for at, each in enumerate(scripts)], defaultdict(list)
    async with TestServer(scripted_model(scripts, requests)) as server:
        again = partial(rollmill.run_async, sweep_of(made_up, scripts, server.port), out=made_up.parent / "run")
        assert not rows(await again(quiet=True))
        scripts[0]["judge"], scripts[1]["user"][1] = MET, [STOP, []]
        requests.clear()
        result = await again(quiet=True)
    assert outcomes(result) == [(1, "user_stop")] * 2
    assert [[role for role, _ in requests["judged", at]] for at in (0, 1)] == [["judge"], ["user", "judge"]]
    assert [json.loads(row["user_turns"]) for row in rows(result)] == [["Yes", STOP]] * 2


async def test_an_episode_that_was_cut_off_scores_0_even_if_its_state_cannot_be_graded(made_up, monkeypatch):
    monkeypatch.setattr(Task, "_state_checks", lambda *_: (1 / 0 for _ in "x"))
    result, _ = await run(made_up, script("refuse", [calls(*["nothing"] * 10)]), script("refuse"))
    assert outcomes(result) == [(0, "too_many_errors")]
    assert {row["repeat"] for row in rows(result, "errors")} == {1}


async def test_an_own_agent_may_skip_calls_and_make_its_own(made_up, tmp_path):
    (tmp_path / "own.py").write_text(
        "async def agent(trial):\n"
        "    reply = await trial.model.chat(trial.messages, tools=trial.tools)\n"
        "    await trial.call(reply['tool_calls'][1])\n"
        "    await trial.respond('Restart.')\n"
        "    for expression in ('9**9**9', '6*7'):\n"
        "        await trial.call({'name': 'calculate', 'arguments': {'expression': expression}})\n"
    )
    played = script("acts", [calls("peek", "allow")], ["Help!", calls("restart"), "Done."])
    result, _ = await run(made_up, played, agent={"model": "agent", "strategy": str(tmp_path / "own.py")})
    assert outcomes(result) == [(1, "finished")]
    huge, small = [m["content"] for m in json.loads(rows(result)[0]["messages"]) if m["role"] == "tool"][1:]
    assert (huge, small) == ("Error: int too large to convert to float", "42")


async def test_text_beside_a_programs_message_replaces_no_earlier_result(made_up, tmp_path):
    (tmp_path / "own.py").write_text(
        "async def agent(trial):\n"
        "    first = await trial.model.chat(trial.messages, tools=trial.tools)\n"
        "    result = await trial.call(first['tool_calls'][1])\n"
        "    second = await trial.model.chat([*trial.messages, first, result], tools=trial.tools)\n"
        "    await trial.respond('Restart.', reply=second)\n"
    )
    agent = [calls("own_notes", "allow"), calls("send_message_to_user", text="I will not say 1000.")]
    played = script(FIX, agent, ["Help!", calls("restart"), STOP])
    result, _ = await run(made_up, played, agent={"model": "agent", "strategy": str(tmp_path / "own.py")})
    checks = json.loads(rows(result)[0]["grade"])["checks"]
    assert [(check["name"], check["passed"]) for check in checks] == [("database", True), ("says 1000", False)]


async def test_the_audit_plays_the_users_part_and_stands_in_for_the_judge(made_up):
    loaded = suite("telecom", path=made_up)
    found = [await audit_task(loaded, task_id) for task_id in loaded.task_ids]
    assert [(each.solution_passes, each.noop_passes) for each in found] == [
        (True, t == "refuse") for t in loaded.task_ids
    ]
    train = suite("telecom", "train", path=made_up).info
    assert (loaded.info.training, loaded.info.needs) == ("test_split", {"user", "judge"})
    assert (train.training, train.needs, train.name) == ("allowed", {"user"}, "tau2-bench:telecom:train")


async def test_an_export_holds_both_sides_and_imports_again(made_up, tmp_path):
    result, _ = await run(made_up, SOLVED, script(FIX, [calls(*["nothing"] * 10)]), script(FIX, user=[""]))
    document = json.loads("".join(Export(StoredRun(tmp_path / "run"), "tau2-bench").text()))
    assert document["info"]["environment_info"] == {"domain_name": "telecom", "policy": "Be kind."}
    assert (document["info"]["num_trials"], document["tasks"][0]["evaluation_criteria"]["actions"][0]) == (
        3,
        {"name": "allow"},
    )
    solved, *others = simulations = sorted(document["simulations"], key=lambda each: each["trial"])
    assert [each["termination_reason"] for each in others] == ["too_many_errors", "infrastructure_error"]
    sides = [message["requestor"] for message in solved["messages"] if message["role"] == "tool"]
    assert sides == ["assistant", "assistant", "user"]

    for simulation in simulations:
        del simulation["info"]["rollmill"]
    (tmp_path / "theirs.json").write_text(json.dumps(document))
    import_files([tmp_path / "theirs.json"], tmp_path / "imported")
    imported = rollmill.open(tmp_path / "imported")
    columns = ("suite", "task_id", "reward", "stop_reason", "steps", "tool_calls", "tool_errors")
    for ours, theirs in zip(rows(result), rows(imported), strict=True):
        assert [ours[name] for name in columns] == [theirs[name] for name in columns]
        assert json.loads(ours["messages"])[1:] == json.loads(theirs["messages"])
    [made] = json.loads(rows(imported)[0]["user_calls"])
    assert json.loads(rows(imported)[0]["messages"])[made["message"]]["content"] == STOP
    assert len(rows(imported, "errors")) == 1
    [task] = json.loads("".join(Export(StoredRun(tmp_path / "imported"), "tau2-bench").text()))["tasks"]
    assert "data get" in task["user_scenario"]["instructions"]

    for broken, cause in ({"mode": "full_duplex"}, "voice"), ({"reward_info": {"reward": 2}}, "simulation 1.*reward"):
        (tmp_path / "bad.json").write_text(json.dumps(document | {"simulations": [solved | broken]}))
        with pytest.raises(InputError, match=cause):
            import_files([tmp_path / "bad.json"], tmp_path / "refused")


async def test_an_unfinished_run_is_still_unfinished_after_an_export_and_an_import(made_up, tmp_path):
    await run(made_up, SOLVED, SOLVED, script(FIX, user=[""]))
    document = json.loads("".join(Export(StoredRun(tmp_path / "run"), "tau2-bench").text()))
    for ending in ("user_stop", "infrastructure_error"):
        kept = [each for each in document["simulations"] if each["termination_reason"] == ending]
        (tmp_path / "part.json").write_text(json.dumps(document | {"simulations": kept}))
        import_files([tmp_path / "part.json"], tmp_path / ending)
        [cell] = StoredRun(tmp_path / ending).manifest.cells
        assert (cell.tasks, cell.repeats, cell.baseline) == (1, 3, True)


def test_files_of_one_model_under_other_settings_are_other_arms_and_keep_no_key(tmp_path):
    def player(llm, **arguments):
        return {"llm": llm, "llm_args": arguments}

    same = {"environment_info": {"domain_name": "retail"}, "agent_info": player("a"), "user_info": player("u")}
    changes = [
        {},
        {"agent_info": player("a", api_key="sk-secret", seed=7)},
        {"agent_info": player("a", thinking={"budget_tokens": 1024})},
        {"user_info": player("u", reasoning_effort="low")},
        {"max_steps": 30},
    ]
    simulation = {"task_id": "1", "termination_reason": "user_stop", "reward_info": {"reward": 1}}
    paths = [tmp_path / f"{at}.json" for at in range(len(changes))]
    for path, change in zip(paths, changes, strict=True):
        info = same | {"max_steps": 200} | change
        path.write_text(json.dumps({"info": info, "tasks": [], "simulations": [simulation]}))
    import_files(paths, tmp_path / "run")
    assert [cell.repeats for cell in StoredRun(tmp_path / "run").manifest.cells] == [2, 1, 1, 1]
    assert "sk-secret" not in (tmp_path / "run/run.json").read_text()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"retrieval": "alltools"}, "'alltools' needs an embedding API and a sandboxed shell"),
        ({"retrieval": "bm25_reranker"}, "'bm25_reranker' needs a reranking model"),
        ({"retrieval": "bm26"}, "bm25"),
        ({"split": "small"}, "no split 'small'. Choose from: base, train"),
    ],
)
def test_bad_options_are_refused_by_name(made_up, options, cause):
    with pytest.raises(InputError, match=cause):
        suite("telecom", path=made_up, **options)


def test_data_get_checks_every_file(made_up, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    get, tasks = partial(CliRunner().invoke, command), "data/tau2/domains/telecom/tasks.json"
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=made_up)) as server:
        server.socket.listen(64)
        Thread(target=server.serve_forever, args=(0.01,)).start()
        got = get(["tau2-bench", "--from", f"http://127.0.0.1:{server.server_port}"])
        server.shutdown()
    folder = tmp_path / "home" / "tau2-bench"
    assert got.stdout == f"{folder}\n" and "already there" in get(["tau2-bench"]).output

    (folder / tasks).write_text("[]")
    assert "--force" in str(get(["tau2-bench"]).exception)
    with pytest.raises(InputError, match=r"tasks\.json is not the pinned file.*--force"):
        suite("telecom")
    assert get(["tau2-bench", "--from", str(made_up)]).exit_code == 0
    assert len(suite("telecom").task_ids) == 4

    (made_up / tasks).write_text("[]")
    with pytest.raises(InputError, match=r"not the pinned file.*checkout"):
        suite("telecom", path=made_up)


def test_a_judge_that_leaves_out_an_assertion_has_not_passed_it():
    one = verdicts(["Is polite."])
    assert [check.passed for check in read_verdict(2, f"```json\n{MET}\n```")] == [True, True]
    assert [check.passed for check in read_verdict(2, one[1])] == [False]
    for reply in (one[0], "{}", '{"results": []}', "[]", MET.replace("true", '"perhaps"')):
        with pytest.raises(UnusableReply):
            read_verdict(2, reply)


class Account(BaseModel):
    balance: float
    cards: list[str] = []


def test_a_trial_keeps_only_the_rows_that_it_changed_and_1_is_not_1_point_0():
    shared = {
        "accounts": {key: Account(balance=1.0) for key in "abc"},
        "cards": {"x": {"on": True}, "y": {"on": False}},
    }
    tables, other = Tables(shared, written_in_scans="cards"), Tables(shared)
    accounts = tables.rows["accounts"]
    accounts["a"].cards.append("x")
    accounts["b"].balance = 1
    accounts["d"] = accounts["c"].model_copy()
    for card in tables.rows["cards"].values():
        card["on"] = False
    tables.settle()
    assert [(table, key) for table, key, *_ in tables.edits()] == [*[("accounts", k) for k in "abd"], ("cards", "x")]
    assert list(accounts) == list("abcd") and dict(accounts.items())["c"] is shared["accounts"]["c"]
    assert (other.rows["accounts"]["a"].cards, other.rows["cards"]["x"]) == ([], {"on": True})


def test_bm25_gives_a_common_word_a_share_of_the_mean_weight():
    index, rare = BM25Okapi([["the", "fee"], ["the", "card"], ["a", "b"]]), math.log(2.5 / 1.5)
    assert index.get_scores(["fee", "fee", "unknown"]) == pytest.approx([2 * rare, 0, 0])
    assert index.get_scores(["the"]) == pytest.approx([0.25 * 3 * rare / 5] * 2 + [0])


def test_upstreams_unions_of_a_model_and_a_dict_reach_openai_unchanged():
    either = {"anyOf": [{"$ref": "#/$defs/Flight"}, {"additionalProperties": True, "type": "object"}]}
    schema = {"type": "object", "properties": {"flights": {"type": "array", "items": either}}}
    assert adapted(json.loads(json.dumps(schema)), ["plain_root", "properties_and_items"]) == schema
