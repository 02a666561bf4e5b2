import pytest

from rollmill_workers.agents.text_actions import parse_action, parse_as_tau_bench

ACTION = '{"name": "note", "arguments": {"text": "Action: ```{}```"}}'


@pytest.mark.parametrize(
    "form",
    [
        "@",
        "Thought: easy.\nAction:\n@",
        "Thought: easy.\nAction:\n```json\n@\n```",
        "Thought: easy.\n```\n@\n```\nThat should do.",
        "```\nThought: easy.\nAction: @\n```",
        "**Action:** `@`",
        'Action: {"name": "draft", "arguments": {}}\nNo, rather\nAction: @',
    ],
)
def test_an_action_is_found_however_it_is_dressed(form):
    assert parse_action(form.replace("@", ACTION)) == ("note", {"text": "Action: ```{}```"})


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        ("42", "42"),
        ('Use this:\n```json\n{"a": 1}\n```', 'Use this:\n```json\n{"a": 1}\n```'),
        ("Thought: 42?\nAction: It is 41.", "It is 41."),
        ("Thought: 42?\nFinal Answer: 41", "41"),
        ("Thought: it is 42.", None),
        ('Action: {"name": "note", "arguments": {"text": 42', None),
        ('```json\n{"name": "note", "arguments": {"text": 42,}}\n```', None),
        ('Action: {"name": 1}', None),
    ],
)
def test_words_are_said_but_no_thought_and_no_broken_action(reply, words):
    assert parse_action(reply) == (words and ("respond", {"content": words}))


def test_tau_bench_says_a_fenced_action_to_the_user():
    fenced = '```json\n{"name": "note", "arguments": {}}\n```'
    assert parse_as_tau_bench(f"Action:\n{fenced}") == ("respond", {"content": fenced})
