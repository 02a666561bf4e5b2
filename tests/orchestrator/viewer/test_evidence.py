import json

from hypothesis import given
from hypothesis import strategies as st

from rollmill.viewer.evidence.alignment import line_up
from rollmill.viewer.evidence.conversation import turns_of
from rollmill.viewer.evidence.state import compare, cut_tables
from rollmill_envs.grade import MORE, Change, Difference, Grade
from rollmill_envs.state.diff import differences, row_changes
from rollmill_envs.state.equality import same
from rollmill_envs.state.values import MISSING
from tests.support.site import first_different_call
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


def test_what_a_grade_left_out_is_not_shown_as_unchanged():
    one, two, more = (Change("t", key, "f" * (key != MORE), "changed", 1, 2) for key in ("1", "2", MORE))
    grade = Grade(1, True, [], [one, more], [one, two])
    assert ([(value.key, value.verdict) for value in compare(grade)], cut_tables(grade)) == ([("1", "match")], ["t"])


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
    assert [(call.arguments, call.result) for call in agent.calls] == [('{"n": 1}', "one"), ("{broken", "two")]
    assert (agent.calls[1].step.error, agent.calls[0].step, user.text) == (True, None, "Hi")


def scripted(*replies):
    """A row. A reply in capitals is speech, and the letters of any other are its calls."""
    messages = []
    for reply in replies:
        if reply.isupper():
            messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": "Yes."}]
            continue
        made = [calling(name, {}, "ok", str(at)) for at, name in enumerate(reply)]
        messages.append({"role": "assistant", "tool_calls": [call["tool_calls"][0] for call, _ in made]})
        messages += [result for _, result in made]
    return {"messages": json.dumps(messages)}


def test_wording_and_calls_diverge_apart_and_an_extra_call_shifts_nothing():
    lines = line_up([turns_of(scripted("HI", "a", "c")), turns_of(scripted("HELLO", "ab", "c"))])
    assert [(line.same, line.first_divergence, line.different_call) for line in lines] == [
        (False, True, None),
        (True, False, None),
        (True, False, None),
        (False, False, 2),
        (True, False, None),
    ]


SCRIPTS = st.lists(st.text("abc", min_size=1, max_size=2) | st.sampled_from("XY"), max_size=8)


@given(SCRIPTS, SCRIPTS)
def test_the_marked_call_is_the_first_at_which_the_sequences_differ(one, other):
    rows = [scripted(*one), scripted(*other)]
    lines, number = line_up(list(map(turns_of, rows))), first_different_call(*rows)
    assert [line.different_call for line in lines if line.different_call] == [number] * bool(number)
    made = [[[call.number for call in turn.calls] if turn else [] for turn in line.turns] for line in lines]
    before = made[: next((at for at, line in enumerate(lines) if line.different_call), len(lines))]
    assert all(ours == theirs for ours, theirs in before)
    assert number is None or [number] in made[len(before)]


@given(st.lists(SCRIPTS, min_size=1, max_size=5))
def test_lining_up_keeps_all_that_was_said_and_done_in_order(scripts):
    def texts(turns):
        return [text for turn in turns if turn for text in turn.texts() if text]

    conversations = [turns_of(scripted(*script)) for script in scripts]
    lines = line_up(conversations)
    assert [texts(line.turns[n] for line in lines) for n in range(len(scripts))] == list(map(texts, conversations))


def test_calls_are_the_same_however_their_json_is_spelled():
    def action(arguments):
        call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
        return turns_of({"messages": json.dumps([call])})[0].calls[0].action

    assert action('{"a": 1, "b": "\\u00e9"}') == action('{"b":"é","a":1.0}') != action('{"a": true, "b": "é"}')


def test_without_a_record_actions_written_as_text_are_parsed_again():
    messages = [
        {"role": "assistant", "content": 'Thought:\nLook.\nAction:\n{"name": "find", "arguments": {"id": 7}}'},
        {"role": "user", "content": "API output: found"},
        {"role": "assistant", "content": "Say it back."},
        {"role": "user", "content": "API output: is what I typed"},
    ]
    acted, spoke, user = turns_of({"messages": json.dumps(messages)})
    assert [(call.name, call.fields, call.result) for call in acted.calls] == [("find", {"id": "7"}, "found")]
    assert (spoke.calls, user.role) == ([], "user")
