"""What checks and grade functions may return."""

import asyncio
import re
import warnings
from decimal import Decimal
from unittest import TestCase

import numpy as np
import pytest

from rollmill import CheckResult, Grade, InputError, Suite, Task
from rollmill_envs.errors import InfrastructureError
from rollmill_workers.trial.anatomy import anatomy
from tests.support.episodes import Scripted, play

both_ways = pytest.mark.parametrize("way", ["grade", "checks"])


async def passes(way, grader, reply="Done."):
    suite = Suite("s", state={"n": 1}, tasks=[Task("t", "Go.", **{way: grader})])
    return (await play(suite, reply=reply, judge=Scripted("NO", "NO")))[1].passed


async def is_polite(judge):
    return await judge.ask("Polite?")


def in_assert(judge):
    assert judge.ask("Polite?")


def in_failing_assert(judge):
    rude = judge.ask("Rude?")
    assert not rude


async def in_and(db, judge):
    return judge.ask("Polite?") and db["n"] == 1


async def dropped(judge):
    judge.ask("Polite?")
    return True


async def through_a_helper(judge):
    assert is_polite(judge)


@both_ways
@pytest.mark.parametrize(
    "grader",
    [in_assert, in_failing_assert, in_and, dropped, through_a_helper, lambda judge: all([judge.ask("Polite?")])],
)
async def test_a_forgotten_await_is_a_bug_even_with_warnings_off(way, grader):
    with warnings.catch_warnings(action="ignore"), pytest.raises(InfrastructureError, match="never awaited"):
        await passes(way, grader)


async def test_one_graders_forgotten_await_is_not_anothers():
    async def slow(db):
        await asyncio.sleep(0.01)
        return True

    good, bad = await asyncio.gather(passes("grade", slow), passes("grade", in_and), return_exceptions=True)
    assert (good, type(bad)) == (True, InfrastructureError)
    with pytest.warns(RuntimeWarning, match="never awaited"):
        slow(None)


@both_ways
@pytest.mark.parametrize(
    "value",
    [
        *({"passed": False}, {}, "no", "", np.str_("1"), (0, "a", "b"), [True], [], {1}, object(), 3, -1),
        *(float("nan"), ("no", "why"), (True, np.False_), Grade(1, "no"), np.array([True, False]), is_polite),
    ],
)
async def test_anything_but_a_verdict_is_a_bug(way, value):
    with pytest.raises((TypeError, ValueError)):
        await passes(way, lambda db: value)


@both_ways
@pytest.mark.parametrize("form", [bool, int, float, np.bool_, Decimal, lambda ok: (ok, 7), lambda ok: Grade(ok, ok)])
async def test_the_forms_of_a_verdict(way, form):
    assert [await passes(way, lambda db, ok=ok: form(ok)) for ok in (True, False)] == [True, False]


def require_yes(reply):
    assert reply == "yes"


class Requirements:
    def yes(self, reply):
        require_yes(reply)

    def __call__(self, reply):
        self.yes(reply)


def with_unittest(reply):
    TestCase().assertEqual(reply, "yes")


def with_a_helper(reply):
    for line in reply.splitlines():
        require_yes(line)


@both_ways
@pytest.mark.parametrize("grader", [require_yes, with_a_helper, with_unittest, Requirements(), Requirements().yes])
async def test_a_function_may_only_assert(way, grader):
    assert [await passes(way, grader, reply) for reply in ("yes", "no")] == [True, False]


def forgets_to_return(reply):
    reply.startswith("yes")


async def drops_the_judges_answer(judge):
    await judge.ask("Polite?")


@both_ways
@pytest.mark.parametrize("grader", [forgets_to_return, drops_the_judges_answer])
async def test_a_function_that_cannot_fail_is_refused(way, grader):
    with pytest.raises(InputError, match="would always pass"):
        await passes(way, grader)


def only_says_no(reply):
    if reply != "yes":
        return False
    return None


@pytest.mark.parametrize("grader", [only_says_no, lambda reply: require_yes(reply)])
async def test_a_none_that_may_mean_yes_is_a_bug(grader):
    with pytest.raises(TypeError, match="A check returned None"):
        await passes("checks", grader, "yes")


async def test_a_none_that_can_only_mean_no_fails_a_check():
    assert [await passes("checks", lambda reply: re.match("y", reply), reply) for reply in "yn"] == [True, False]


@both_ways
@pytest.mark.parametrize(
    ("grader", "signature"),
    [(lambda db, reply: reply == "18", "failed_check"), (lambda db: db["n"] == 2, "no_state_change")],
)
async def test_a_wrong_answer_is_not_blamed_on_the_state(way, grader, signature):
    task = Task("t", "Go.", **{way: [grader] if way == "checks" else grader})
    _, grade = await play(Suite("s", state={"n": 1}, tasks=[task]), reply="17")
    assert anatomy(grade, "finished", "17", [])[0] == signature


async def test_a_grader_of_state_and_reply_may_say_which_check_reads_words():
    def grader(db, reply):
        return Grade(0, False, [CheckResult("n", False, "goal"), CheckResult("tone", True, "goal", on_words=True)])

    _, grade = await play(Suite("s", state={"n": 1}, tasks=[Task("t", "Go.", grade=grader)]))
    assert anatomy(grade, "finished", "", [])[0] == "no_state_change"
