import asyncio
import json
import random
import shutil
from hashlib import sha256

import pytest

import rollmill
from rollmill_envs.errors import InfrastructureError, InputError
from rollmill_envs.protocol import Ending, TrialContext
from rollmill_tasks.tau_bench import suite
from rollmill_tasks.tau_bench.data.layout import has_data
from rollmill_tasks.tau_bench.state_hash import DatabaseHasher, effects
from tests.support.api_streams import body_of
from tests.support.scripted_http import serving, stream
from tests.support.tau_fixture import BOOKING, CANCEL, HOME

pytestmark = pytest.mark.usefixtures("small_data")


def scripted(*lines):
    """A user model that says `lines`, and the list of what it was asked."""
    remaining, asked = iter(lines), []

    def model(messages):
        asked.append([message["content"] for message in messages])
        return next(remaining)

    return model, asked


def test_a_conversation_from_reset_to_reward():
    model, asked = scripted("Cancel it.", "Yes.", "Bye ###STOP###", "Again.")
    episode = suite("retail").episode(0, user=model)
    assert episode.reset() == "Cancel it."
    assert episode.step("respond", {"content": "Sure?"}).stop is None
    assert json.loads(episode.step("cancel_pending_order", CANCEL).text)["status"] == "cancelled"
    assert episode.step("respond", {"content": "Done."}).stop == "user_stop"
    assert asked[-1] == [
        "Play a customer.\n\nInstruction: Cancel the lamp.\n",
        *("Hello.", "Cancel it.", "Sure?", "Yes.", "Done."),
    ]
    assert episode.reward() == 1
    episode.reset()
    assert [episode.reward(), episode.reward()] == [0, 0]


def test_a_failure_names_the_fields_that_differ():
    episode = suite("retail").episode(0)
    episode.step("cancel_pending_order", CANCEL | {"reason": "ordered by mistake"})
    (difference,) = episode.grade().differences
    assert (difference.key, difference.field, difference.kind) == ("open", "cancel_reason", "wrong_value")


def test_outputs_ignore_case_and_commas_and_count_only_in_replies():
    episode = suite("retail").episode(1)
    episode.step("respond", {"content": "It is $1,200."})
    episode.step("think", {"thought": "blue"})
    checks = [(check.name, check.kind, check.passed) for check in episode.grade().checks]
    assert checks == [("database", "guardrail", True), ("says 1200", "goal", True), ("says Blue", "goal", False)]
    episode.step("respond", {"content": "BLUE"})
    assert episode.reward() == 1


@pytest.mark.parametrize(("amount", "reward"), [(250, 1), (250.0, 0), ("250", 0)])
def test_equal_numbers_of_another_type_fail(amount, reward):
    episode = suite("airline").episode(1)
    episode.step("send_certificate", {"user_id": "u1", "amount": amount})
    assert episode.reward() == reward
    assert bool(episode.grade().differences) == (not reward)


def test_key_order_shows_in_observations_but_not_in_the_grade():
    episode = suite("retail").episode(0)
    episode.step("cancel_pending_order", CANCEL)
    episode.step("modify_user_address", {"user_id": "u1", **HOME})
    assert episode.reward() == 1
    episode.reset()
    episode.step("modify_user_address", {"user_id": "u1", **HOME})
    assert '"state": "WY", "country": "UK"' in episode.step("get_user_details", {"user_id": "u1"}).text


def test_the_hash_is_that_of_the_text_form():
    hasher = DatabaseHasher({"t": {"b": {"y": [1.0], "x": {}}}, "empty": {}})
    assert hasher.hash({}) == sha256(b"(('empty', ()), ('t', (('b', (('x', ()), ('y', (1.0,)))),)))").hexdigest()
    assert effects([("t", "b", {"x": {}}, {"x": []})]) == {}


def test_item_changes_keep_float_noise_and_exchanges_round_it():
    episode = suite("retail").episode(0)
    swap = {"item_ids": ["red"], "new_item_ids": ["blue"], "payment_method_id": "gift_card_1"}
    modified = json.loads(episode.step("modify_pending_order_items", {"order_id": "open", **swap}).text)
    exchanged = json.loads(episode.step("exchange_delivered_order_items", {"order_id": "sent", **swap}).text)
    assert modified["payment_history"][-1]["amount"] == 10.3 - 10.1 != exchanged["exchange_price_difference"] == 0.2
    assert episode.step("cancel_pending_order", CANCEL).text == "Error: wrong_status"


def test_an_overnight_connection_leaves_the_next_day():
    route = {"origin": "A", "destination": "C", "date": "2024-05-20"}
    (pair,) = json.loads(suite("airline").episode(0).step("search_onestop_flight", route).text)
    assert [leg["date"] for leg in pair] == ["2024-05-20", "2024-05-21"]


def test_changes_made_before_a_failure_stay():
    episode = suite("airline").episode(0)
    twice = [{"payment_id": "voucher", "amount": 75}] * 2
    assert episode.step("book_reservation", BOOKING | {"payment_methods": twice}).text == "Error: 'voucher'"
    assert {change.table for change in episode.grade().changes} == {"users"}


def test_endings():
    episode = suite("retail").episode(0)
    assert episode.step("nope").text == "Unknown action nope"
    episode.step("cancel_pending_order", CANCEL)
    transfer = episode.step("transfer_to_human_agents")
    assert (transfer.stop, transfer.error, episode.reward()) == ("transfer", True, 1)
    assert transfer.text.startswith("Error: TransferToHumanAgents.invoke() missing 1 required")

    for name, arguments in (("respond", {}), ("think", {"thought": json.loads("[" * 200 + "]" * 200)})):
        episode.reset()
        episode.step("cancel_pending_order", CANCEL)
        assert (episode.step(name, arguments).stop, episode.reward()) == ("bad_arguments", 0)

    episode = suite("airline").episode(1)
    stops = [episode.step("send_certificate", {"user_id": "u1", "amount": 1}).stop for _ in range(4)]
    assert stops == [None, None, None, "tool_crash"]


async def test_running_out_of_steps_scores_zero_with_a_correct_database():
    environment = suite("retail").open("0", TrialContext(0))
    await environment.call("cancel_pending_order", CANCEL)
    grade = await environment.grade(Ending("max_steps", []))
    assert (grade.reward, [check.passed for check in grade.checks]) == (0, [True, False])


async def test_interleaved_trials_share_neither_writes_nor_the_solution():
    bench, chance = suite("airline"), random.Random(0)
    identity = bench.task_identity("0")

    async def play(steps):
        environment = bench.open("0", TrialContext(0))
        for call in bench.describe("0").solution[:steps]:
            for _ in range(chance.randrange(4)):
                await asyncio.sleep(0)
            assert not (await environment.call(call.name, call.arguments)).error
        return (await environment.grade(Ending("user_stop", []))).passed

    lengths = [chance.randrange(3) for _ in range(2000)]
    assert await asyncio.gather(*map(play, lengths)) == [steps == 2 for steps in lengths]
    assert bench.task_identity("0") == identity


@pytest.mark.parametrize(
    ("expression", "text"),
    [
        (" 2 + 3 * 4", "14.0"),
        ("-7//2", "-4.0"),
        ("-0.001", "-0.0"),
        ("10**400/10**378", "1e+22"),
        ("(-1)**(9**999)", "-1.0"),
        ("+".join("1" * 2000), "2000.0"),
        ("2(3)", "Error: 'int' object is not callable"),
        ("9**9**9**9", "Error: int too large to convert to float"),
        ("*".join(["9**9999"] * 2000), "Error: int too large to convert to float"),
        ("1+" * 10**5, "Error: the expression is longer than 20000 characters"),
        ("1e3", "Error: bad_characters"),
    ],
    ids=lambda value: value[:20],
)
def test_calculator(expression, text):
    assert suite("retail").episode(0).step("calculate", {"expression": expression}).text == text


@pytest.mark.parametrize(
    ("strategy", "lines", "opening", "remembered"),
    [
        ("react", ["Thought: hm\nUser Response: Hi"], "hm\nUser Response: Hi", ["Thought: hm\nUser Response: Hi"]),
        ("verify", ["a", "false", "b", "TRUE"], "b", ["b"]),
        ("verify", ["a", "no", "b", "no", "c", "no"], "c", []),
        ("reflection", ["a", "no", "Response: try", "b", "true"], "b", ["a", "b"]),
        ("reflection", ["a", "no", "Response: try", "b", "no"], "a", ["a", "b"]),
    ],
)
def test_user_strategies(strategy, lines, opening, remembered):
    bench = suite("retail", user_strategy=strategy)
    goodbye = bench.info.simulated_user[1]
    model, asked = scripted(*lines, goodbye, goodbye)
    episode = bench.episode(1, user=model)
    assert episode.reset() == opening
    assert episode.step("respond", {"content": "More?"}).stop == "user_stop"
    assert asked[len(lines)][1:] == ["Hello.", *remembered, "More?"]
    assert "Ask for the {total}." in asked[0][0]


def test_a_malformed_user_reply_is_not_the_agents_failure():
    with pytest.raises(InfrastructureError, match="User Response:"):
        suite("retail", user_strategy="react").episode(0, user=lambda messages: "Hi").reset()


def test_its_sources_are_all_that_another_machine_needs(small_data_home, tmp_path, monkeypatch):
    bench = suite("airline")
    for source in bench.info.sources:
        copy = tmp_path / source.relative_to(small_data_home)
        (shutil.copytree if source.is_dir() else shutil.copy)(source, copy)
    assert has_data(tmp_path / "tau-bench", "airline", ("test",))
    monkeypatch.setenv("ROLLMILL_DATA", str(tmp_path))
    assert suite("airline").identity() == bench.identity()


def test_names_settings_and_identity():
    test, train, verified = suite("retail"), suite("retail", "train"), suite("retail", user_strategy="verify")
    assert (test.info.name, test.info.training) == ("tau-bench:retail", "test_split")
    assert (train.info.name, train.info.training) == ("tau-bench:retail:train", "allowed")
    assert test.info.strategies == {"act": "Act.", "react": "Think, then {respond: content}"}
    assert test.identity() == train.identity() != verified.identity()
    with pytest.raises(InputError, match=r"no airline split 'train'\. Choose from: test"):
        suite("airline", "train")
    with pytest.raises(InputError, match="ids are 0 to 1"):
        test.episode(2)


async def test_a_resume_asks_the_user_again_when_its_reply_could_not_be_read(tmp_path):
    said = ["User Response: Hello.", "How can I help?", "I forgot the format.", "###STOP###"]
    async with serving(*(stream(body_of("openai-chat", text=text)) for text in said)) as server:
        sweep = {
            "suites": [{"use": "tau-bench", "domain": "retail", "user_strategy": "react", "limit": 1}],
            "endpoints": {"e": {"base_url": server.url}},
            "agent": {"model": "m"},
            "run": {"workers": 0},
        }
        with pytest.warns(rollmill.IncompleteRunWarning):
            await rollmill.run_async(sweep, out=tmp_path, quiet=True)
        run = await rollmill.run_async(sweep, out=tmp_path, quiet=True)
    assert run.trials.to_table()["stop_reason"].to_pylist() == ["user_stop"] and len(server.requests) == 4
