import gzip
import json
from collections import Counter

import pytest

from rollmill.simulator import Behaviour
from rollmill.simulator.catalogue import Source
from rollmill.simulator.player import Player
from rollmill.simulator.request import BadRequest, read_request
from rollmill_envs.errors import InputError
from rollmill_tasks.loader import SuiteRef
from rollmill_workers.agents.text_actions import parse_action
from rollmill_workers.trial.faults import FAULTS
from tests.orchestrator.simulator.shop import OPENING, SHOP, body, header

FLAWLESS = Behaviour(mistakes=0)


def ask(player, messages=OPENING, fields=None, **trial):
    content = json.dumps(body(messages, **fields or {})).encode()
    return player.reply(read_request(*header(**trial).values(), content))


def play(player, results=(), fields=None, **trial):
    """The arguments of each call up to the final answer. Tools give `results`, then "ok"."""
    messages, made, results = list(OPENING), [], iter(results)
    while (reply := ask(player, messages, fields, **trial)).calls:
        made.append(json.loads(reply.calls[0].arguments))
        messages += [{"role": "assistant"}, {"role": "tool", "content": next(results, "ok")}]
    return made


def solution(count):
    return [{"item": "tea 🍵", "count": count}, {"item": "Action: cup", "count": 2}]


def failures_by_task(behaviour, **fields):
    player = Player([SHOP], behaviour)
    trials = [(task, repeat) for task in range(40) for repeat in range(12)]
    return Counter(t for t, repeat in trials if play(player, (), fields, task_id=f"t{t}", repeat=repeat) != solution(t))


def test_mistakes_follow_the_model_the_temperature_and_the_task():
    large, small = (failures_by_task(Behaviour(), model=model, temperature=0) for model in ("x-large", "x-small"))
    hot = failures_by_task(Behaviour(), model="x-large", temperature=1.5)
    assert 0 < large.total() < min(small.total(), hot.total())
    assert max(small.values()) - min(small[task] for task in range(40)) >= 9
    assert not failures_by_task(FLAWLESS)
    assert failures_by_task(Behaviour(mistakes=1)).total() == 480


def test_mistakes_are_of_three_kinds_and_repeat_in_another_player():
    first, second, reseeded = (
        [play(player, repeat=repeat) for repeat in range(30)]
        for player in (Player([SHOP], Behaviour(mistakes=1, seed=seed)) for seed in (0, 0, 1))
    )
    assert first == second != reseeded
    assert {len(calls) for calls in first} == {1, 2, 3}


@pytest.mark.parametrize("fault", FAULTS.values())
def test_a_call_that_met_a_tool_fault_is_repeated_if_the_agent_recovers(fault):
    first, second = solution(1)
    results = [fault.text, fault.text, "ok", fault.text]
    assert play(Player([SHOP], Behaviour(mistakes=0, recovery=1)), results) == [first] * 3 + [second] * 2
    assert play(Player([SHOP], Behaviour(mistakes=0, recovery=0)), results) == [first, second]


@pytest.mark.parametrize("instructions", ["Reply with Action:", "Reply with Thought: and Action:"])
def test_an_agent_without_tools_acts_in_text(instructions):
    player, messages = Player([SHOP], FLAWLESS), [{"role": "system", "content": instructions}, *OPENING]
    actions = []
    for _ in range(3):
        text = ask(player, messages, {"tools": None}).text
        assert text.startswith("Thought:") == ("Thought:" in instructions)
        actions.append(parse_action(text))
        messages += [{"role": "assistant", "content": text}, {"role": "user", "content": "API output: ok"}]
    assert actions == [*(("set_stock", each) for each in solution(1)), ("respond", {"content": "Counted."})]


def test_the_user_opens_then_stops_and_the_judge_agrees():
    player = Player([SHOP], FLAWLESS)
    assert ask(player, role="user").text == "Yes, please go ahead."
    assert ask(player, [{"role": "user", "content": "Agent: Counted."}], role="user").text == "###STOP###"
    assert ask(player, [{"role": "assistant", "content": "Hi"}, *OPENING], role="user").text == "###STOP###"
    assert ask(player, role="judge").text == "Yes"


def test_each_arm_gets_its_own_variant_of_a_renamed_suite():
    harder = SuiteRef(SHOP.use, {"extra": 100})
    player = Player([Source(SHOP, "store", "easy"), Source(harder, "store", "hard")], FLAWLESS)
    assert play(player, suite="store", arm="easy") == solution(1)
    assert play(player, suite="store", arm="hard") == solution(101)
    with pytest.raises(BadRequest, match="It serves: store"):
        ask(player)


def test_recordings_are_played_by_task_repeat_and_role(tmp_path):
    def line(trial):
        messages = [{"role": "user", "content": f"Hi {trial}"}, {"role": "assistant", "content": f"Hello {trial}"}]
        return json.dumps({"task_id": "t1", "trial": trial, "messages": messages})

    path = tmp_path / "saved-on-windows.jsonl.gz"
    path.write_bytes(gzip.compress(f"{line(1)}\r\n\r\n{line(0)}".encode("utf-8-sig")))
    player = Player([SHOP], Behaviour(replay=path))
    assert [ask(player, repeat=repeat).text for repeat in range(3)] == ["Hello 0", "Hello 1", "Hello 0"]
    assert ask(player, role="user", repeat=1).text == "Hi 1"
    with pytest.raises(BadRequest, match="no conversation for task 't2'"):
        ask(player, task_id="t2")


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.jsonl", b'{"task_id": "t1", "messages": []}\n{"messages": []}', "line 2: no task is named"),
        ("a.jsonl", b"[1", "line 1"),
        ("a.jsonl", b"", "no conversation"),
        ("a.jsonl", b"\xff\xfe{", "UTF-8"),
        ("a.gz", b"plain", "cannot read"),
    ],
)
def test_bad_recordings_are_refused_at_the_start(tmp_path, name, content, complaint):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=complaint):
        Player([SHOP], Behaviour(replay=tmp_path / name))
