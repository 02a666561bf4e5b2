"""Playing one trial of any suite without a model."""

from rollmill_envs.protocol import Ending, TrialContext
from rollmill_envs.state.diff import as_data


async def play(suite, calls=(), reply="Done.", task_id=None, seed=0, **context):
    """Return the observations and the grade."""
    env = suite.open(task_id or suite.task_ids[0], TrialContext(seed, **context))
    try:
        _, opening = await env.reset()
        seen = [await env.call(step.name, as_data(dict(step.arguments))) for step in calls]
        return seen, await env.grade(Ending("finished", [*opening, {"role": "assistant", "content": reply}]))
    finally:
        await env.close()


class Scripted:
    """A user's or judge's model that gives set replies and keeps what it was asked."""

    def __init__(self, *replies):
        self.replies = list(replies)
        self.asked = []

    async def complete(self, messages):
        self.asked.append(list(messages))
        return self.replies.pop(0)
