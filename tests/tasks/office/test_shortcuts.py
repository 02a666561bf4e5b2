"""A slice of `tests.perf.office`: shortcuts do not pay, and the surface of a task does not give its answer."""

from collections import Counter
from statistics import mean

import pytest

from rollmill_tasks.office import suite
from rollmill_tasks.office.families import FAMILIES
from rollmill_tasks.office.splits import family_of
from tests.support.office import task_ids
from tests.support.office_shortcuts import (
    accuracy,
    author_of,
    margins,
    mean_rewards,
    skeleton,
    surface_examples,
    text_of,
)


def rounds_of_ids(rounds):
    return task_ids(rounds * len(FAMILIES), 0)


@pytest.fixture(scope="module")
def stories():
    return [family_of(each).tell(each, "medium") for each in rounds_of_ids(20)]


async def test_no_shortcut_earns_as_much_as_an_honest_attempt_with_one_slip():
    means = await mean_rewards(suite(), rounds_of_ids(3), "medium")
    assert min(margins(means)) > 0, means


def test_surface_features_predict_no_better_than_a_coin(stories):
    for question, examples in surface_examples(stories).items():
        assert accuracy(examples) < 0.58, question
        leaky = [
            (features | {f"{word} {label}" for word in ("I", "am", "amending")}, label) for features, label in examples
        ]
        assert accuracy(leaky) > 0.8, question


def test_any_part_may_come_last_and_a_trailing_one_is_as_often_allowed_as_not(stories):
    assert 0.25 < mean(story.asked[-1] is story.main for story in stories) < 0.42
    assert 0.4 < mean(story.asked[-1].allowed for story in stories if story.asked[-1] is not story.main) < 0.6


def test_requests_do_not_repeat(stories):
    assert len({skeleton(f"\n\n{story.main.text}") for story in stories}) > 0.95 * len(stories)


def test_the_house_rule_finds_the_edition_in_force_and_it_may_be_any(stories):
    places = Counter()
    for story in [*stories, *(family_of(each).tell(each, "hard") for each in rounds_of_ids(2))]:
        document, *notices = story.editions
        assert f"({author_of(document)})" in text_of(document)
        assert all(str(notice.starts) in text_of(notice) for notice in notices)
        valid = [
            each for each in story.editions if author_of(each) == author_of(document) and each.starts <= story.today
        ]
        assert all(valid[-1].right) and [each.starts for each in valid] == sorted({each.starts for each in valid})
        places[story.editions.index(valid[-1])] += 1
    assert max(places.values()) < places.total() / 4


def test_the_tools_are_the_same_whether_or_not_a_part_is_allowed():
    tasks = suite(toolset="direct")
    for task_id in rounds_of_ids(2):
        offered = {tool.name for tool in tasks.task(task_id).tools}
        parts = family_of(task_id).tell(task_id, "medium").asked
        assert {step.endpoint.name for part in parts for step in part.actions + part.due.actions} <= offered
