"""Opening, playing, grading and closing one episode. Sweeps, feeds, `serve`, `audit` and the estimate all come here."""

import asyncio
from collections.abc import Awaitable

from msgspec.structs import replace

from rollmill_envs.errors import UnusableReply
from rollmill_envs.grade import Grade
from rollmill_envs.protocol import TrialContext
from rollmill_workers.trial.api import Trial
from rollmill_workers.trial.calls import Helper
from rollmill_workers.trial.episode import CLOSE, RESET, Episode
from rollmill_workers.trial.events import JUDGE, USER, End, ModelCall
from rollmill_workers.trial.transcript import Transcript


async def play(episode: Episode, *, graded: bool = True) -> tuple[Transcript, Grade]:
    setup, lease = episode.setup, episode.lease
    episode.loop = asyncio.get_running_loop()
    user = Helper(episode, USER) if USER in setup.samplers else None
    judge = Helper(episode, JUDGE) if JUDGE in setup.samplers else None
    setup.stalls.enter()
    try:
        episode.watch.begin(RESET)
        context = TrialContext(
            lease.seed, user, judge, setup.run.block_timeout, setup.run.parallel_tools, episode.watch
        )
        episode.env = await setup.suite.open_async(lease.task_id, context)
        # Nothing outlives the only process to see that a grader ended it, so grading has failed until it returns.
        unwatched = setup.run.workers == 0 and not setup.suite.info.replayable
        try:
            end = await episode.play(_agent)
            if unwatched:
                episode.record.set_grading_failed(True)
            transcript = episode.transcript()
            grade = await episode.grade(end, transcript) if graded else Grade(0.0, False)
        except UnusableReply as error:
            for helper in filter(None, (user, judge)):
                helper.disown(error.reply)
            raise
        finally:
            if unwatched:
                episode.record.set_grading_failed(False)
            episode.watch.begin(CLOSE)
            await episode.env.close()
    finally:
        setup.stalls.leave()
        episode.watch.begin(None)
    if judge and episode.replay:
        _drop_unused_verdicts(episode, judge)
    return transcript, replace(grade, judge=judge.replies) if judge else grade


def _agent(episode: Episode) -> Awaitable[str | None]:
    return episode.setup.agent(Trial(episode))


def _drop_unused_verdicts(episode: Episode, judge: Helper) -> None:
    """An earlier grader may have asked other questions."""
    events, used = episode.record.events, set(map(id, judge.used))
    end = next(position for position, event in enumerate(events) if type(event) is End)
    events[end + 1 :] = [event for event in events[end + 1 :] if type(event) is not ModelCall or id(event) in used]
