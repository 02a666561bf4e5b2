import asyncio
import threading
import time

import pytest

from rollmill_envs import blocking
from rollmill_envs.blocking import Pacer
from rollmill_envs.errors import InfrastructureError


@pytest.fixture(autouse=True)
def forgiving_clock(monkeypatch):
    """On a busy machine even an empty function can take milliseconds."""
    monkeypatch.setattr(blocking, "QUICK_S", 0.1)


def on_the_loop():
    return threading.current_thread() is threading.main_thread()


async def proven_quick():
    pacer = Pacer(on_the_loop)
    assert not await pacer.call(on_the_loop, 60)
    for _ in range(1000):
        if await pacer.call(on_the_loop, 60):
            return pacer
    pytest.fail("never moved onto the loop")


async def test_a_function_moves_onto_the_loop_and_off_again():
    pacer = await proven_quick()
    await pacer.call(lambda: time.sleep(0.25), 60)
    assert not await pacer.call(on_the_loop, 60)


async def test_a_function_may_run_its_own_loop_wherever_it_runs():
    pacer = await proven_quick()
    assert (
        await pacer.call(lambda: asyncio.Runner(loop_factory=asyncio.new_event_loop).run(asyncio.sleep(0, 7)), 60) == 7
    )


async def test_many_calls_block_at_once():
    barrier = threading.Barrier(200, timeout=30)
    pacer = Pacer(on_the_loop)
    assert sorted(await asyncio.gather(*(pacer.call(barrier.wait, 60) for _ in range(200)))) == list(range(200))


async def test_a_blocked_call_is_given_up():
    release = threading.Event()
    with pytest.raises(InfrastructureError, match=r"blocked for more than 0\.05 s"):
        await Pacer(on_the_loop).call(release.wait, 0.05)
    release.set()


@pytest.mark.parametrize("inline", [False, True])
async def test_a_spinning_call_is_interrupted(inline):
    ended = threading.Event()

    def spin():
        try:
            while True:
                pass
        finally:
            ended.set()

    pacer = await proven_quick() if inline else Pacer(spin)
    with pytest.raises(InfrastructureError, match="blocked"):
        await pacer.call(spin, 0.05)
    assert ended.wait(30)
    assert await pacer.call(lambda: 1, 60) == 1


async def test_system_exit_on_the_loop_ends_only_the_call():
    with pytest.raises(InfrastructureError, match="SystemExit"):
        await (await proven_quick()).call(lambda: exit(3), 60)
