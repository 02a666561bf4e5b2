"""Playing a task with a scripted agent and no model, as `audit`, the estimate and the check before a run do."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from rollmill_envs.grade import Grade
from rollmill_envs.protocol import BaseSuite, Call, Message, Prompt
from rollmill_envs.state.diff import as_data
from rollmill_workers.messages import Lease, Script
from rollmill_workers.models.chat import Chat, MessageChat
from rollmill_workers.models.turn import Caller, ToolCall, Turn, Usage
from rollmill_workers.models.wire.codec import encode
from rollmill_workers.trial.api import Trial
from rollmill_workers.trial.episode import Episode
from rollmill_workers.trial.events import JUDGE, USER
from rollmill_workers.trial.play import play
from rollmill_workers.trial.setup import Sampler, Setup

_IDLE_REPLY = "I am sorry, I cannot help with that."
_OVER_TO_YOU = "Please take the next step on your side."
_MOST_REPLIES = 50


class FixedReply:
    """A model that always says `text`, once it has made any `calls`."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.calls: list[ToolCall] = []

    def chat(self, prompt: Prompt) -> Chat:
        return MessageChat(prompt)

    async def reply(self, chat: Chat, caller: Caller) -> Turn:
        calls, self.calls = self.calls, []
        return Turn("" if calls else self.text, calls, "stop", Usage())


async def make_call(trial: Trial, call: Call, user: FixedReply) -> Message | None:
    """Run one call of a solution, or have the user run it, and return what the agent is told."""
    arguments = as_data(dict(call.arguments))
    if not call.by_user:
        return await trial.call({"name": call.name, "arguments": arguments})
    user.calls = [ToolCall("u0", call.name, encode(arguments).decode())]
    return await trial.respond(_OVER_TO_YOU)


def offline_setup(
    suite: BaseSuite, agent: Callable[[Trial], Awaitable[None]], user: FixedReply, judge: FixedReply | None = None
) -> Setup:
    return Setup(suite, agent, {USER: Sampler(user), JUDGE: Sampler(judge or user, digest=1)})


def scripted_setup(suite: BaseSuite, task_id: str, script: Script) -> Setup:
    """For one play. A judge is taken to approve of the solution, and not of doing nothing."""
    go_on, goodbye = suite.info.simulated_user
    user, judge = FixedReply(go_on), FixedReply("")

    async def agent(trial: Trial) -> None:
        task = suite.describe(task_id)
        calls, answer = (task.solution or (), task.answer) if script == "solution" else ((), _IDLE_REPLY)
        judge.text = task.verdicts[script != "solution"]
        for call in calls:
            await make_call(trial, call, user)
        user.text = goodbye
        for _ in range(_MOST_REPLIES):
            if await trial.respond(answer) is None:
                return

    return offline_setup(suite, agent, user, judge)


async def play_offline(setup: Setup, task_id: str, seed: int, *, graded: bool = True) -> Grade:
    episode = Episode(setup, Lease("0" * 32, 0, task_id, "", 0, seed))
    _, grade = await play(episode, graded=graded)
    if episode.end and episode.end.traceback:
        raise ValueError(episode.end.traceback.splitlines()[-1])
    return grade


async def offered_tools(suite: BaseSuite, task_id: str, seed: int = 0) -> list[Mapping[str, Any]]:
    """The schemas that an agent is handed, which only an opened environment can tell."""
    tools: list[Mapping[str, Any]] = []

    async def look(trial: Trial) -> None:
        tools.extend(trial.tools)

    await play_offline(
        offline_setup(suite, look, FixedReply(suite.info.simulated_user[0])), task_id, seed, graded=False
    )
    return tools
