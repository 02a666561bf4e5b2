"""Options, splits, and the promise that a task is the same everywhere."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmill_envs.errors import InputError
from rollmill_envs.protocol import Ending, TrialContext
from rollmill_tasks.loader import SuiteRef, load_suite
from rollmill_tasks.office import VERSION, suite
from rollmill_tasks.office.families import FAMILIES
from tests.support.office import content_digest, play

PINNED = {"2": "780efcf2b50dcdaaf474066c7acbe6e0"}


def test_the_test_split_is_pinned_whatever_the_hash_seed():
    """If this fails after a deliberate change, raise VERSION and pin the new digest."""
    assert content_digest() == PINNED[VERSION]
    code = "from tests.support.office import content_digest; print(content_digest())"
    elsewhere = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | {"PYTHONHASHSEED": "4321"},
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
        check=True,
    )
    assert elsewhere.stdout.strip() == PINNED[VERSION]


def test_the_test_split_has_300_tasks_at_any_seed():
    tasks = suite()
    ids = list(tasks.task_ids)
    assert len(set(ids)) == 300 and ids == list(suite(seed=9).task_ids)
    assert len({tasks.describe(each).domain for each in ids[:7]}) == 7
    assert set(Counter(each.rpartition(".")[0] for each in ids).values()) == {9, 10}
    assert (tasks.info.training, tasks.info.aside_domains) == ("test_split", ())


def test_train_is_unbounded_and_lacks_a_quarter_of_the_families():
    train = suite(split="train")
    ids = train.task_ids
    groups = {train.describe(each).group for each in ids[:48]}
    assert len(ids) > 10**12 and train.info.training == "allowed"
    assert len(groups) == len(FAMILIES) * 3 / 4
    assert len({FAMILIES[name].domain for name in FAMILIES.keys() - groups}) == 7
    assert not any(each in ids for each in suite().task_ids)
    assert not set(ids[:48]) & set(suite(split="train", seed=1).task_ids[:48])


TRAIN = suite(split="train", seed=3)


@given(st.integers(0, len(TRAIN.task_ids) - 1))
def test_an_id_leads_back_to_its_position(position):
    assert TRAIN.task_ids.index(TRAIN.task_ids[position]) == position


@pytest.mark.parametrize("task_id", ["", "sales.close_deal.train3-01", "sales.close_deal.train4-1", "x.train3-1", 7])
def test_other_ids_are_not_in_the_split(task_id):
    assert task_id not in TRAIN.task_ids


def test_domains_and_limit_select_without_changing_tasks():
    chosen = suite(domains=["hr", "support"], limit=5)
    assert len(chosen.task_ids) == 5 and set(chosen.task_ids) < set(suite().task_ids)
    assert {chosen.describe(each).domain for each in chosen.task_ids} == {"hr", "support"}
    assert chosen.identity() == suite().identity()
    assert len(suite(split="train", domains="simple", limit=1000).task_ids) == 1000


def test_options_that_change_tasks_change_the_identity():
    variants = [{}, {"difficulty": "hard"}, {"toolset": "direct"}, {"simulated_user": False}]
    assert len({str(suite(**options).identity()) for options in variants}) == 4


@pytest.mark.parametrize("options", [{"domains": ["legal"]}, {"domains": []}, {"difficulty": 4}, {"limit": 0}])
def test_a_bad_option_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        load_suite(SuiteRef("office", options))


def test_harder_tasks_have_more_in_the_way():
    sizes = [
        sum(len(rows) for family in FAMILIES.values() for rows in family.tell("any", difficulty).tables.values())
        for difficulty in ("easy", "medium", "hard")
    ]
    assert sizes[0] < sizes[1] < sizes[2]


async def test_a_withheld_fact_reaches_the_agent_only_through_the_user():
    task_id = "finance.bill_hours.test-0"
    tasks = suite()
    task = tasks.task(task_id)
    number = next(step.arguments["body"]["customer_po"] for step in task.solution if "customer_po" in str(step))
    assert number not in f"{task.prompt} {task.state}"

    class Requester:
        async def complete(self, messages):
            return messages[0]["content"]

    environment = tasks.open(task_id, TrialContext(seed=0, user=Requester()))
    await environment.reset()
    assert number in (await environment.respond("What is the PO number?")).text
    assert not (await environment.grade(Ending("user_stop", []))).passed

    alone = suite(simulated_user=False)
    assert number in alone.task(task_id).prompt and alone.task(task_id).user is None
    assert (await play(alone, task_id, task.solution))[1].passed


def test_the_need_for_a_user_model_does_not_depend_on_the_selection():
    assert suite().info.needs == suite(limit=1).info.needs == {"user"}
    assert not suite(simulated_user=False).info.needs
