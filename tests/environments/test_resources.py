import asyncio
from contextlib import asynccontextmanager, nullcontext

import pytest

from rollmill import Folder, InfrastructureError, InputError, Suite, Task, call, check
from tests.support.episodes import play

pytestmark = pytest.mark.usefixtures("scratch_home")


class Service:
    """It notes what happens, and can be made to wait or fail at each step."""

    def __init__(self, waits_in=None, fails_in=None):
        self.log, self.waits_in, self.fails_in = [], waits_in, fails_in
        self.waiting, self.go_on = asyncio.Event(), asyncio.Event()

    async def step(self, name):
        if name == self.waits_in:
            self.waiting.set()
            await self.go_on.wait()
        if name == self.fails_in:
            raise ConnectionError(name)
        self.log.append(name)

    @asynccontextmanager
    async def connect(self, task):
        await self.step("open")
        yield [task.id]
        await self.step("close")  # Not in a `finally`, as people often write it.

    def suite(self, folder, **task):
        async def use(db):
            db["repo"]
            await self.step("tool")
            db.resources.append("used")
            return db.resources

        async def grade(db):
            db["repo"]
            await self.step("grade")
            return db.resources == ["t", "used"]

        tasks = [Task("t", "Go.", grade=grade, **task)]
        return Suite("s", state={"repo": Folder(folder)}, tools=[use], resources=self.connect, tasks=tasks)


async def test_the_solution_and_the_trial_each_have_their_own(tmp_path):
    service = Service()
    seen, grade = await play(service.suite(tmp_path, solution=[call("use")]), [call("use")])
    assert seen[0].text == '["t","used"]' and grade.passed
    assert service.log == ["open", "tool", "close", "open", "tool", "grade", "close"]


@pytest.mark.parametrize("step", ["open", "tool", "grade", "close"])
async def test_a_failure_is_an_error_and_what_was_opened_is_closed(tmp_path, step):
    service = Service(fails_in=step)
    with pytest.raises((ConnectionError, InfrastructureError), match=step):
        await play(service.suite(tmp_path), [call("use")])
    assert ("close" in service.log) == (step in ("tool", "grade"))


@pytest.mark.parametrize("solution", [None, [call("use")]])
@pytest.mark.parametrize("step", ["open", "tool", "grade", "close"])
async def test_no_cancellation_cuts_a_teardown_short(tmp_path, step, solution):
    service = Service(waits_in=step)
    trial = asyncio.create_task(play(service.suite(tmp_path, solution=solution), [call("use")]))
    await service.waiting.wait()
    for _ in range(10):
        trial.cancel()
        await asyncio.sleep(0)
    service.go_on.set()
    await asyncio.wait([trial])
    assert trial.cancelled() and service.log.count("open") == service.log.count("close")


async def test_a_teardown_that_hangs_is_an_error():
    service = Service(waits_in="close")

    async def passes(db):
        return True

    suite = Suite("s", resources=service.connect, tasks=[Task("t", "Go.", grade=passes)])
    with pytest.raises(InfrastructureError, match=r"Closing db\.resources took over"):
        await play(suite, block_timeout=0.01)


async def test_a_check_on_resources_is_a_goal_since_their_start_is_unknown():
    checks = [check("a", lambda db: db.resources == "t"), check("b", lambda db: False)]
    suite = Suite("s", resources=lambda task: nullcontext(task.id), tasks=[Task("t", "Go.", checks=checks)])
    assert [one.kind for one in (await play(suite))[1].checks] == ["goal", "goal"]


def test_what_makes_no_context_manager_is_refused():
    async def undecorated(task):
        yield

    for given in (undecorated, Service().connect(None), "text"):
        with pytest.raises(InputError, match="asynccontextmanager"):
            Suite("s", resources=given, tasks=[Task("t", "Go.", solution=[])])
