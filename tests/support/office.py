"""Playing office tasks, for tests and the benchmark."""

from rollmill_envs.digest import digest
from rollmill_envs.protocol import Ending, TrialContext
from rollmill_tasks.office import suite
from rollmill_tasks.office.apps import ENDPOINTS
from rollmill_tasks.office.splits import family_of
from rollmill_tasks.office.story.company import company
from rollmill_tasks.office.tasks import SYSTEM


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


def content_digest():
    """All that the test split shows an agent or demands of it: whole by default, and one round of each variant."""
    parts = [SYSTEM, company().tables, [[each.description, *each.fields] for each in ENDPOINTS.values()]]
    for options in ({}, {"difficulty": "easy", "limit": 32}, {"difficulty": "hard", "toolset": "direct", "limit": 32}):
        tasks = suite(**options)
        for task in map(tasks.task, tasks.task_ids):
            effects = family_of(task.id).tell(task.id, options.get("difficulty", "medium")).effects
            parts.append([task.id, task.prompt, task.user, task.state, repr(task.solution), repr(effects)])
    return digest(parts)
