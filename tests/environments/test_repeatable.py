import asyncio

from rollmill import Task
from rollmill_envs.grading.repeatable import Repeatable
from rollmill_envs.protocol import Activity
from rollmill_envs.state.snapshot import BaseState


async def test_a_feed_does_not_wait_for_a_solution_that_another_feeds_loop_is_playing():
    repeatable, solved, plays = Repeatable(Task("t", "Go.")), BaseState({}).fork(), []

    async def in_the_other_feed():
        plays.append("other")
        return solved

    async def solve():
        confirming = asyncio.wait_for(repeatable.confirm(solved, in_the_other_feed, Activity()), 30)
        await asyncio.to_thread(asyncio.run, confirming)
        plays.append("own")
        return solved

    await repeatable.confirm(solved, solve, Activity())
    assert plays == ["other", "own"]
