"""Playing office tasks, for tests and the benchmark."""

from rollmill_envs.protocol import Ending, TrialContext


class SilentUser:
    async def complete(self, messages):
        return "###STOP###"


async def start(suite, task_id):
    environment = suite.open(task_id, TrialContext(seed=0, user=SilentUser()))
    await environment.reset()
    return environment


async def play(suite, task_id, calls):
    """Make the calls, and return their observations and the grade."""
    environment = await start(suite, task_id)
    seen = [await environment.call(each.name, dict(each.arguments)) for each in calls]
    return seen, await environment.grade(Ending("finished", []))
