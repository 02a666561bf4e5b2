"""The trial actor: it owns one trial's environment and life, and always ends in a row or an error."""

import asyncio
import time
import traceback
from typing import Any

import msgspec

from rollmill_envs.grade import Grade
from rollmill_envs.protocol import Ending, TrialContext
from rollmill_workers.messages import Lease
from rollmill_workers.models.turn import Caller, CallError
from rollmill_workers.models.wire.codec import encode, mend
from rollmill_workers.rows import ErrorRow, Row
from rollmill_workers.trial.anatomy import anatomy
from rollmill_workers.trial.episode import Episode
from rollmill_workers.trial.journal import Diverged
from rollmill_workers.trial.playback import Playback
from rollmill_workers.trial.speaker import Helper, Learner, Speaker
from rollmill_workers.trial.stage import Stage

_MAX_ERROR_CHARS = 8000


class TrialActor:
    __slots__ = (
        "_agent",
        "_episode",
        "_interruption",
        "_journal",
        "_judge",
        "_playback",
        "_stage",
        "_stop_reason",
        "_user",
        "lease",
        "started_at",
        "task",
    )
    task: asyncio.Task[None]

    def __init__(self, stage: Stage, lease: Lease) -> None:
        self._stage, self.lease = stage, lease
        self._journal = stage.journal_type(lease.trial_id, lease.replay, stage.house.replies)
        self._interruption: tuple[str, str] | None = None

    @property
    def replayable(self) -> bool:
        return self._stage.suite.info.replayable

    def interrupt(self, kind: str, reason: str) -> None:
        """End the trial as an error."""
        self._interruption = kind, reason
        self.task.cancel()

    async def run(self) -> Row | ErrorRow:
        if self._journal.replaying and not self.replayable:
            self._journal.restart()
        while True:
            try:
                return await self._attempt()
            except Diverged:
                if self._playback and not self._stop_reason:
                    difference = self._playback.difference(self._episode.messages if self._episode else [])
                    return self._error("diverged", difference or "the replay goes on after the stored trial's end")
                self._journal.restart()
            except BaseException as error:  # a tool's sys.exit() or stray cancellation ends its own trial only
                if self._interruption:
                    return self._error(*self._interruption)
                if self.task.cancelling() or isinstance(error, GeneratorExit):
                    raise
                if self.failed_call or not self._journal.forget_helper_reply():
                    return self._failure(error)

    @property
    def failed_call(self) -> tuple[str, CallError] | None:
        """The role whose endpoint failed the trial, and how."""
        for speaker in self._speakers():
            if speaker.failed:
                return speaker.caller.role, speaker.failed
        return None

    async def _attempt(self) -> Row:
        stage, lease, journal = self._stage, self.lease, self._journal
        self.started_at = time.time()
        self._stop_reason: str | None = None
        self._episode: Episode | None = None
        self._agent = stage.agent_type(stage.agent, self._caller("agent"), journal)
        self._user = Helper(stage.user, self._caller("user"), journal) if stage.user else None
        self._judge = Helper(stage.judge, self._caller("judge"), journal) if stage.judge else None
        playback = self._playback = Playback(lease.script) if lease.script else None
        if playback:
            self._agent.script = playback.agent
            if self._user:
                self._user.script = playback.user
        markers = stage.house.markers
        slot = markers.enter(lease.trial_id, waits_for_model=True)
        run = stage.house.job.run
        context = TrialContext(lease.seed, self._user, self._judge, run.block_timeout, run.parallel_tools)
        env = await stage.suite.open_async(lease.task_id, context)
        try:
            episode = self._episode = Episode(stage, lease.trial_id, env, self._agent)
            stop_reason = await episode.play()
            if playback and playback.difference(episode.messages):
                raise Diverged
            self._stop_reason = stop_reason
            slot = markers.enter(lease.trial_id, waits_for_model=self._judge is not None)
            grade = await env.grade(Ending(stop_reason, episode.messages))
        finally:
            markers.leave(slot)
            slot = markers.enter(lease.trial_id)
            try:
                await env.close()
            finally:
                markers.leave(slot)
        if journal.replaying:
            raise Diverged
        if failed := self.failed_call:  # the environment's code caught an outage and went on
            raise failed[1]
        return self._row(episode, stop_reason, grade)

    def _caller(self, role: str) -> Caller:
        cell, lease = self._stage.cell, self.lease
        return Caller(cell.suite, lease.task_id, cell.arm, lease.repeat, role, lease.seed)

    def _speakers(self) -> list[Speaker]:
        return [speaker for speaker in (self._agent, self._user, self._judge) if speaker]

    def _common(self) -> dict[str, Any]:
        stage, lease, episode = self._stage, self.lease, self._episode
        agent, user, judge = self._agent, self._user, self._judge
        system = [{"role": "system", "content": text} for text in episode.system] if episode else []
        return {
            "trial_id": lease.trial_id,
            "suite": stage.cell.suite,
            "task_id": lease.task_id,
            "arm": stage.cell.arm,
            "factors": stage.cell.factors,
            "repeat": lease.repeat,
            "simulated": stage.simulated,
            "task_hash": lease.task_hash,
            "started_at": self.started_at,
            "model": episode and episode.model,
            "input_tokens": agent.input,
            "cached_tokens": agent.cached,
            "output_tokens": agent.output,
            "reasoning_tokens": agent.reasoning,
            "cost_usd": agent.cost,
            "user_input_tokens": user and user.input,
            "user_output_tokens": user and user.output,
            "user_cost_usd": user and user.cost,
            "judge_input_tokens": judge and judge.input,
            "judge_output_tokens": judge and judge.output,
            "judge_cost_usd": judge and judge.cost,
            "messages": _json(system + episode.messages if episode else []),
            "user_turns": _json(self._user.texts) if self._user else None,
        }

    def _row(self, episode: Episode, stop_reason: str, grade: Grade) -> Row:
        if not 0 <= grade.reward <= 1:
            raise ValueError(f"a reward must be between 0 and 1, not {grade.reward!r}")
        task = self._stage.suite.describe(self.lease.task_id)
        error_tools = list(episode.error_tools)
        failure, kinds, fields = anatomy(grade, stop_reason, episode.last_text, error_tools)
        queued_s = sum(speaker.queued_s for speaker in self._speakers())
        system = len(episode.system)
        for step in episode.timeline:
            step.message += system
        row = Row(
            **self._common(),
            domain=task.domain,
            group=task.group,
            reward=float(grade.reward),
            passed=bool(grade.passed),
            stop_reason=stop_reason,
            steps=self._agent.caller.calls,
            tool_calls=episode.tool_calls,
            tool_errors=episode.tool_errors,
            tool_faults=episode.tool_faults,
            duration_s=max(0.0, time.time() - self.started_at + self._journal.replayed_s - queued_s),
            queued_s=queued_s,
            restarts=self._journal.restarts,
            failure=failure,
            difference_kinds=kinds,
            difference_fields=fields,
            error_tools=error_tools,
            grade=_json(grade),
            timeline=_json(episode.timeline),
        )
        if isinstance(self._agent, Learner):
            row.policy_version, row.tokens = self._agent.tokens.oldest_version, self._agent.tokens.encoded()
        return row

    def _failure(self, error: BaseException) -> ErrorRow:
        if failed := self.failed_call:
            return self._error(f"{failed[0]}_endpoint", str(failed[1]))
        summary = traceback.format_exception_only(error)[-1].strip()
        trace = "".join(traceback.format_exception(error))
        return self._error("grader" if self._stop_reason else "environment", summary, trace)

    def _error(self, kind: str, summary: str, trace: str | None = None) -> ErrorRow:
        scrub = self._stage.house.scrub
        return ErrorRow(
            **self._common(),
            kind=kind,
            stop_reason=self._stop_reason,
            error=mend(scrub(summary)[:_MAX_ERROR_CHARS]),
            traceback=trace and mend(scrub(trace)[-_MAX_ERROR_CHARS:]),
        )


def _json(value: Any) -> bytes:
    try:
        return encode(value)
    except (TypeError, ValueError):  # a state or a check's detail holds an object that JSON has no form for
        return encode(msgspec.to_builtins(value, enc_hook=repr))
