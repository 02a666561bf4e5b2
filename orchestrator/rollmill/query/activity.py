"""What the process on a run is doing, or why there is none."""

import shlex
import socket
import time
from typing import Literal, NamedTuple

from rollmill.progress import INTERRUPTED, Progress
from rollmill.store.lock import Holder
from rollmill.store.reader import StoredRun
from rollmill.terminal import as_argument, duration

State = Literal["starting", "running", "stopping", "paused", "not responding", "stopped", "complete"]

_SILENT_S = 10.0
"""A process that is at work says so every second."""
_BUDGET = "run.budget_usd"


class Activity(NamedTuple):
    state: State
    holder: Holder | None
    progress: Progress | None = None
    """What the holder last said."""
    reason: str | None = None
    """A sentence on why nothing is going on."""
    command: str | None = None
    """The one that goes on with the run."""

    @property
    def at_work(self) -> bool:
        return self.state in ("starting", "running", "stopping")


def activity_of(run: StoredRun, holder: Holder | None, unfinished: bool) -> Activity:
    last = run.progress()
    if holder:
        return _held(holder, last if last and last.pid in (None, holder.pid) else None)
    if run.manifest.kind == "import":
        reason = "The imported files lack some results, and rollmill cannot run those trials."
        return Activity("stopped", None, reason=reason) if unfinished else Activity("complete", None)
    if run.manifest.kind == "feed":
        closed = last and last.stop_reason == INTERRUPTED  # which is how every feed ends
        return Activity("stopped", None, reason=None if closed else _why_stopped(last))
    if not unfinished:
        return Activity("complete", None)
    why = _why_stopped(last)
    raising = ["--set", f"{_BUDGET}=AMOUNT"] * (_BUDGET in (why or ""))
    return Activity("stopped", None, None, why, shlex.join(["rollmill", "resume", as_argument(run.location), *raising]))


def _held(holder: Holder, progress: Progress | None) -> Activity:
    if _is_suspended(holder):
        return Activity("paused", holder, progress, f"It is suspended; `kill -CONT {holder.pid}` lets it go on.")
    if progress is None:
        return Activity("starting", holder)
    if progress.state == "finished":
        return Activity("stopping", holder, progress)
    if progress.updated_at and (silent_s := time.time() - progress.updated_at) > _SILENT_S:
        reason = f"It has said nothing for {duration(silent_s)}, so it may be suspended or stuck."
        return Activity("not responding", holder, progress, reason)
    return Activity(progress.state, holder, progress)


def _is_suspended(holder: Holder) -> bool:
    import psutil

    try:
        return holder.host == socket.gethostname() and psutil.Process(holder.pid).status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False


def _why_stopped(last: Progress | None) -> str | None:
    if last and last.state != "finished":
        return "The last process did not stop in order: it was killed, crashed or lost its machine."
    return f"The last process stopped: {last.stop_reason.rstrip('.')}." if last and last.stop_reason else None
