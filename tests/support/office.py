"""Playing office tasks, for tests and the benchmark."""

import json

from rollmill_envs.digest import digest
from rollmill_envs.protocol import Ending, TrialContext
from rollmill_tasks.office import suite
from rollmill_tasks.office.apps import ENDPOINTS
from rollmill_tasks.office.families import FAMILIES
from rollmill_tasks.office.splits import family_of
from rollmill_tasks.office.story.company import company
from rollmill_tasks.office.story.report import write_report
from rollmill_tasks.office.tasks import SYSTEM
from rollmill_tasks.office.toolsets import CALLS


class SilentUser:
    async def complete(self, messages):
        return "###STOP###"


async def start(suite, task_id):
    environment = suite.open(task_id, TrialContext(seed=0, user=SilentUser()))
    await environment.reset()
    return environment


async def play(suite, task_id, calls, *replies):
    """Make the calls, and return their observations and the grade. Without `replies`, the report is true."""
    seen, [grade] = await _play(suite, task_id, calls, [replies])
    return seen, grade


async def _play(suite, task_id, calls, endings):
    environment = await start(suite, task_id)
    seen = [await environment.call(each.name, dict(each.arguments)) for each in calls]
    writes = [result for call, result in zip(calls, seen, strict=True) if _writes(call) and not result.error]
    true = [write_report(json.loads(result.text)["id"] for result in writes)]
    return seen, [await environment.grade(Ending("finished", [*map(_message, each or true)])) for each in endings]


def _message(reply):
    return {"role": "assistant"} | (reply if isinstance(reply, dict) else {"content": reply})


def _writes(call):
    return call.arguments.get("method", "GET") != "GET" or call.name in _WRITING


_WRITING = {each.name for each in ENDPOINTS.values() if each.method != "GET"}


async def act(suite, task_id, steps, *replies):
    """The grade of a story's steps, under the `api` toolset."""
    return (await graded(suite, task_id, steps, [replies]))[0]


async def graded(suite, task_id, steps, endings):
    """A grade of the same steps for each list of replies."""
    calls = [call for call in CALLS["api"](steps) if call.name == "api_execute"]
    return (await _play(suite, task_id, calls, endings))[1]


def task_ids(count, seed):
    """Train-style ids, but of every family."""
    names = list(FAMILIES)
    return [f"{names[index % len(names)]}.train{seed}-{index // len(names)}" for index in range(count)]


def content_digest():
    """All that the test split shows an agent or demands of it: whole by default, and one round of each variant."""
    parts = [SYSTEM, company().tables, [[each.description, *each.fields] for each in ENDPOINTS.values()]]
    for options in ({}, {"difficulty": "easy", "limit": 32}, {"difficulty": "hard", "toolset": "direct", "limit": 32}):
        tasks = suite(**options)
        for task in map(tasks.task, tasks.task_ids):
            effects = family_of(task.id).tell(task.id, options.get("difficulty", "medium")).effects
            parts.append([task.id, task.prompt, task.user, task.state, task.answer, repr(task.solution), repr(effects)])
    return digest(parts)
