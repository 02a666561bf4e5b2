"""Playing a task with a scripted agent and no model, as `audit` and the estimate do."""

from collections.abc import Awaitable, Callable

from rollmill_envs.grade import Grade
from rollmill_envs.protocol import BaseSuite, Call, Prompt
from rollmill_envs.state.diff import as_data
from rollmill_workers.messages import Lease
from rollmill_workers.models.chat import Chat, MessageChat
from rollmill_workers.models.turn import Caller, Turn, Usage
from rollmill_workers.trial.api import Trial
from rollmill_workers.trial.episode import Episode
from rollmill_workers.trial.events import JUDGE, USER
from rollmill_workers.trial.play import play
from rollmill_workers.trial.setup import Sampler, Setup


class FixedReply:
    """A model that always says `text`."""

    def __init__(self, text: str) -> None:
        self.text = text

    def chat(self, prompt: Prompt) -> Chat:
        return MessageChat(prompt)

    async def reply(self, chat: Chat, caller: Caller) -> Turn:
        return Turn(self.text, [], "stop", Usage())


async def make_call(trial: Trial, call: Call) -> str:
    """Run one call of a solution, and return its result."""
    return str((await trial.call({"name": call.name, "arguments": as_data(dict(call.arguments))}))["content"])


async def play_offline(
    suite: BaseSuite,
    task_id: str,
    seed: int,
    agent: Callable[[Trial], Awaitable[None]],
    user: FixedReply,
    judge: FixedReply | None,
) -> Grade:
    """Without a judge nothing is graded."""
    samplers = {USER: Sampler(user), JUDGE: Sampler(judge or user, digest=1)}
    episode = Episode(Setup(suite, agent, samplers), Lease("0" * 32, 0, task_id, "", 0, seed))
    _, grade = await play(episode, graded=judge is not None)
    if episode.end and episode.end.traceback:
        raise ValueError(episode.end.traceback.splitlines()[-1])
    return grade
