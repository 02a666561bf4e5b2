import json

from hypothesis import given
from hypothesis import strategies as st

from rollmill.viewer.evidence.conversation import Call, Turn, line_up, turns_of
from rollmill.viewer.evidence.state import compare
from rollmill_envs.grade import Change, Difference, Grade
from rollmill_envs.state.diff import differences, row_changes
from rollmill_envs.state.equality import same
from rollmill_envs.state.values import MISSING
from tests.support.viewed_runs import ORDER, calling


def compared(before, expected, actual):
    wanted, done = (row_changes("t", "k", before, after) for after in (expected, actual))
    return [value[2:] for value in compare(Grade(0, False, [], done, wanted, differences(wanted, done)))]


def test_a_nested_difference_is_narrowed_to_its_value():
    def counting(count):
        return {"status": "sent", "items": [ORDER["items"][0], {"sku": "b", "count": count}]}

    assert compared(ORDER, counting(2), counting(3)) == [
        ("items[1].count", 1, 2, 3, "wrong_value"),
        ("status", "paid", "sent", "sent", "match"),
    ]


def test_rows_that_are_added_or_removed_show_their_fields():
    assert compared(None, {"a": 1, "b": 2}, {"a": 1, "b": 3}) == [
        ("b", MISSING, 2, 3, "wrong_value"),
        ("a", MISSING, 1, 1, "match"),
    ]
    assert compared(None, {"a": 1}, None) == [("a", MISSING, 1, MISSING, "missing_effect")]
    assert compared({"a": 1}, {"a": 1}, None) == [("a", 1, 1, MISSING, "extra_effect")]


def test_only_the_grader_says_what_is_wrong():
    stamp = Change("t", "k", "updated", "changed", 1, 2)
    grade = Grade(0, False, [], [stamp], [], [Difference("u", "k", "f", "wrong_value", "x", "y")])
    assert [(value.path, value.verdict) for value in compare(grade)] == [
        ("f", "wrong_value"),
        ("updated", "not_graded"),
    ]


VALUES = st.recursive(
    st.sampled_from([None, 0, 1, True, "x"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)
ROWS = st.none() | st.dictionaries(st.sampled_from("ab"), VALUES)


@given(ROWS, ROWS, ROWS)
def test_something_is_shown_wrong_exactly_when_the_states_differ(before, expected, actual):
    wrong = [value for value in compared(before, expected, actual) if value[-1] not in ("match", "not_graded")]
    assert bool(wrong) == (not same(expected, actual))


def test_results_join_their_calls_whatever_their_order():
    (first, first_result), (second, second_result) = calling("a", {"n": 1}, "one", "1"), calling("b", {}, "two", "2")
    first["tool_calls"] += second["tool_calls"]
    first["tool_calls"][1]["function"]["arguments"] = "{broken"
    messages = [first, second_result, first_result, {"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    agent, user = turns_of({"messages": json.dumps(messages), "timeline": '[{"message": 1, "error": true}]'})
    assert [(call.arguments, call.result) for call in agent.calls] == [({"n": 1}, "one"), ("{broken", "two")]
    assert (agent.calls[1].step.error, agent.calls[0].step, user.text) == (True, None, "Hi")


def acting(*names):
    return [Turn("assistant", "", calls=[Call(name, {})]) for name in names]


def test_wording_and_calls_diverge_apart_and_an_extra_call_shifts_nothing():
    lines = line_up([[Turn("user", "Hi"), *acting("a", "c")], [Turn("user", "Hello"), *acting("a", "b", "c")]])
    assert [(line.same, line.first_divergence, line.first_different_call) for line in lines] == [
        (False, True, False),
        (True, False, False),
        (False, False, True),
        (True, False, False),
    ]


@given(st.lists(st.text("abc", max_size=6), min_size=1, max_size=5))
def test_lining_up_keeps_every_turn_in_order(scripts):
    transcripts = [acting(*script) for script in scripts]
    lines = line_up(transcripts)
    assert [[line.turns[n] for line in lines if line.turns[n]] for n in range(len(scripts))] == transcripts
    assert sum(line.first_divergence for line in lines) == (len(set(scripts)) > 1)
