"""A trial's life on a worker. It decides what becomes of a stored record, and always ends in a row or an error."""

import asyncio
import math
import time
import traceback

from rollmill_envs.secret_filter import hide_in_error
from rollmill_workers.job import Cell
from rollmill_workers.logs import log
from rollmill_workers.messages import Lease
from rollmill_workers.models.retries import OutageError
from rollmill_workers.models.wire.codec import mend
from rollmill_workers.rows import UNCHANGED, ErrorRow, Row
from rollmill_workers.trial.crashes import AgentFailed, GenerateFailed, ParseFailed
from rollmill_workers.trial.episode import GRADE, RESET, Episode
from rollmill_workers.trial.events import End, join_record, pack
from rollmill_workers.trial.fork_replay import ForkReplay
from rollmill_workers.trial.format1 import Format1Replay, is_format_1
from rollmill_workers.trial.play import play
from rollmill_workers.trial.record_replay import RecordReplay
from rollmill_workers.trial.replay import Checked, Diverged, Outwaited, Replay
from rollmill_workers.trial.row import attempt_columns, scored_row
from rollmill_workers.trial.setup import Setup
from rollmill_workers.trial.watch import AGENT_CODE

_MAX_ERROR_CHARS = 8000
_NO_SECOND_DRAW = "Its episode had ended, and is never played again"


class TrialActor:
    __slots__ = ("_cell", "_interruption", "episode", "lease", "started_at", "task")
    task: asyncio.Task[Row | ErrorRow]
    started_at: float

    def __init__(self, cell: Cell, setup: Setup, lease: Lease) -> None:
        self._cell, self.lease = cell, lease
        self._interruption: tuple[str, str] | None = None
        replay: Replay | None = None
        if stored := lease.stored:
            replay = Format1Replay(stored) if is_format_1(stored) else RecordReplay(stored)
        elif setup.fork:
            replay = ForkReplay(setup.fork)
        self.episode = Episode(setup, lease, replay, lease.restarts + (replay.restarts if replay else 0))

    def interrupt(self, kind: str, reason: str) -> None:
        """End the trial as an error."""
        self._interruption = kind, reason
        self.task.cancel()

    def look(self) -> None:
        """End the trial if one step has taken all of `run.tool_timeout`."""
        setup, watch = self.episode.setup, self.episode.watch
        # Where tools act outside the trial, a reset may be queueing for something there.
        if watch.overdue() and (watch.step != RESET or setup.suite.info.replayable):
            kind = "grader" if watch.step == GRADE else "agent" if watch.step is AGENT_CODE else "environment"
            if kind == "agent" and (gateway := self.episode.gateway) and gateway.runs_the_models_commands:
                self.episode.agent_ended(End("timeout"))  # a command that hangs is the model's doing
                watch.begin(AGENT_CODE)  # stopping it has a time of its own
            else:
                self.interrupt(kind, f"{watch.step} took over {setup.run.tool_timeout:g} s (run.tool_timeout)")

    async def run(self) -> Row | ErrorRow:
        if (replay := self.episode.replay) and not self.episode.setup.suite.info.replayable:
            if replay.grading_failed:
                return self._error(
                    "grader", f"Grading failed earlier, and the suite is not replayable. {_NO_SECOND_DRAW}."
                )
            self._restart("the suite is not replayable")
        graded = not (replay and replay.mode == "check" and replay.stored.verdict is None)
        while True:
            episode = self.episode
            try:
                transcript, grade = await play(episode, graded=graded)
                result = scored_row(self._cell, episode, transcript, grade, self.started_at)
            except BaseException as error:  # a tool's sys.exit() or stray cancellation ends its own trial only
                if not self._interruption and (self.task.cancelling() or self._is_being_destroyed(error)):
                    raise
                if failure := self._outcome(episode.error if isinstance(episode.error, Diverged | Checked) else error):
                    return failure
            else:
                return self._checked(result) if replay and replay.mode.startswith("check") else self._scrubbed(result)

    def _is_being_destroyed(self, error: BaseException) -> bool:
        return isinstance(error, GeneratorExit) and asyncio.current_task(self.task.get_loop()) is not self.task

    def _outcome(self, error: BaseException) -> ErrorRow | None:
        """The error row, or None if the trial has begun again."""
        episode, replay = self.episode, self.episode.replay
        if self._interruption:
            return self._error(*self._interruption)
        if isinstance(error, Checked):
            return self._error(UNCHANGED, "")
        if isinstance(error, Outwaited):
            self.episode = Episode(episode.setup, self.lease, RecordReplay(error.before), episode.record.restarts + 1)
            self.started_at = time.time()
            return None
        if isinstance(error, Diverged):
            assert replay
            if replay.mode == "resume" and not replay.ended:
                self._restart(str(error))
                return None
            advice = f". {_NO_SECOND_DRAW}." if replay.mode == "resume" else ""
            return self._error("diverged", f"{error}{advice}", error.got if replay.mode.startswith("check") else None)
        if episode.failed_call:
            role, failure = episode.failed_call
            trace = "".join(traceback.format_exception(failure)) if isinstance(failure, GenerateFailed) else None
            row = self._error(f"{role}_endpoint", str(failure), trace)
            row.outage = isinstance(failure, OutageError)
            return row
        if isinstance(error, ParseFailed):
            return self._error("parse", str(error), "".join(traceback.format_exception(error)))
        kind = "agent" if isinstance(error, AgentFailed) else "grader" if episode.ended else "environment"
        summary = str(error) if kind == "agent" else traceback.format_exception_only(error)[-1].strip()
        return self._error(kind, summary, "".join(traceback.format_exception(error)))

    def _restart(self, reason: str) -> None:
        old = self.episode
        assert old.replay
        if old.replay.paid:
            log.warning("the trial begins again, with a fresh draw", reason=reason)
        kept = ForkReplay(old.setup.fork) if old.setup.fork else None
        self.episode = Episode(old.setup, self.lease, kept, old.record.restarts + old.replay.paid)
        self.started_at = time.time()

    def _checked(self, row: Row) -> ErrorRow:
        assert self.lease.stored
        stored = self.lease.stored.verdict
        if stored and not (math.isclose(stored[0], row.reward, abs_tol=1e-9) and stored[1] == row.passed):
            was, now = (
                f"{reward:g} ({'passed' if ok else 'failed'})" for reward, ok in (stored, (row.reward, row.passed))
            )
            return self._error("diverged", f"the verdict: it was {was} and is now {now}")
        before, after = self.lease.stored.metrics or {}, row.metrics or {}
        for name in sorted(before.keys() | after.keys()) if stored else ():
            if not math.isclose(before.get(name, math.nan), after.get(name, math.nan), abs_tol=1e-9):
                change = f"was {before.get(name, 'not given')} and is now {after.get(name, 'not given')}"
                return self._error("diverged", f"the metric {name!r}: it {change}")
        return self._error(UNCHANGED, "")

    def _scrubbed(self, row: Row) -> Row:
        if row.traceback:
            row.traceback = mend(hide_in_error(row.traceback)[-_MAX_ERROR_CHARS:])
            log.warning("the agent crashed", traceback=row.traceback)
        return row

    def _error(self, kind: str, summary: str, trace: str | None = None) -> ErrorRow:
        episode, record, stored = self.episode, self.episode.record, self.lease.stored
        if kind == UNCHANGED:
            return self.lease.failed(self._cell, kind, summary)
        row = ErrorRow(
            **attempt_columns(self._cell, episode, episode.transcript(), self.started_at),
            kind=kind,
            error=mend(hide_in_error(summary)[:_MAX_ERROR_CHARS]),
            traceback=trace and mend(hide_in_error(trace)[-_MAX_ERROR_CHARS:]),
        )
        row.stop_reason = next((event.stop_reason for event in record.events if type(event) is End), None)
        if kind != "cancelled":
            record.set_grading_failed(True)
        if record.saved or episode.ended:
            row.record = pack(record.events if episode.ended else record.events[: record.saved])
        elif stored and stored.mode == "resume":  # nothing new has happened, so the earlier attempt's record stands
            row.record = None if is_format_1(stored) else join_record(stored.entries)
            row.stop_reason = episode.replay.stop_reason if episode.replay else None
            if stored.messages:
                row.messages, row.user_turns = stored.messages.encode(), (stored.user_turns or "[]").encode()
        if hasattr(episode, "env") or not episode.setup.suite.info.generated:  # making the task may be what failed
            task = episode.setup.suite.describe(self.lease.task_id)
            row.domain, row.group, row.metadata = task.domain, task.group, task.metadata
        if not (self.lease.script or (stored and stored.mode.startswith("check"))):
            log.error("the trial ended in an error", kind=kind, error=row.error)
        return row
