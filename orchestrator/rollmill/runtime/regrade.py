"""Applying a changed grader to a stored run: its trials are played back, and only a judge is ever called."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import msgspec

from rollmill.runtime.schedule import lease_for
from rollmill.store.reader import StoredRun
from rollmill.store.recovery import Done
from rollmill.sweep.plan import Plan
from rollmill_envs.errors import InputError
from rollmill_workers.messages import Lease, Script
from rollmill_workers.rows import ErrorRow, Row

_KEY = ["suite", "arm", "task_id", "repeat"]
_PAID = ["model", "input_tokens", "cached_tokens", "output_tokens", "reasoning_tokens", "cost_usd"]
_PAID += ["user_input_tokens", "user_output_tokens", "user_cost_usd"]
_TIMED = ["duration_s", "queued_s", "restarts", "timeline"]
_PLAYED = ["messages", "user_turns", "stop_reason", "started_at"]

Key = tuple[str, str, str, int]


def regrade_plan(plan: Plan, original: StoredRun) -> Plan:
    """Check that only grading can have changed, and give the arms the names that they have in the stored rows."""
    if original.manifest.kind not in ("sweep", "regrade"):
        raise InputError(f"{original.location} was made by `{original.manifest.kind}`; only sweeps can be regraded")
    if plan.seed != original.manifest.sweep["seed"]:
        raise InputError("seed must stay as it was, or the stored trials will not replay")
    names = []
    stored = {(cell.suite, frozenset(cell.factors.items())): cell for cell in reversed(original.manifest.cells)}
    for new in plan.manifest.cells:
        if (old := stored.get((new.suite, frozenset(new.factors.items())))) is None:
            raise InputError(f"{original.location} has no arm {new.arm!r} on suite {new.suite}")
        for name in {*old.settings, *new.settings}:
            if name.startswith(("agent.", "user.")) and old.settings.get(name) != new.settings.get(name):
                raise InputError(f"{name} must stay as it was: a regrade plays the stored agent and user back")
        if old.simulated and not new.simulated:
            raise InputError(f"arm {old.arm!r} was simulated, so its regrade must name the simulated model too")
        names.append(old.arm)
    plan = plan.renamed(names)
    manifest = msgspec.structs.replace(
        plan.manifest, kind="regrade", regraded_from=original.folder.address, regraded_id=original.manifest.id
    )
    return replace(plan, manifest=manifest)


class Regrade:
    """A source of the stored run's scored trials, and of those whose conversation ended but got no grade."""

    open_ended = False

    def __init__(self, original: StoredRun, plan: Plan, done: Mapping[tuple[str, str], Done]) -> None:
        import pyarrow.compute as pc

        self._original, self._plan = original, plan
        self._cells = {(cell.suite, cell.arm): position for position, cell in enumerate(plan.job.cells)}
        # An environment may have talked on past an outage, and such a conversation is not the agent's work.
        ended = pc.field("stop_reason").is_valid() & ~pc.field("kind").isin(["agent_endpoint", "user_endpoint"])
        self._stored = [original.trials, original.errors.filter(ended)]
        with original.reading():
            stored = {key for dataset in self._stored for batch in dataset.to_batches(_KEY) for key in _keys(batch)}
        for (suite, arm), scored in done.items():
            trials = zip(scored.tasks.tolist(), scored.repeats.tolist(), strict=True)
            stored.difference_update((suite, arm, scored.task_ids[task], repeat) for task, repeat in trials)
        tasks = [s.task_ids if s.suite.info.generated else set(s.task_ids) for s in plan.selections]
        self._wanted = {
            key
            for key in stored
            if key[:2] in self._cells and key[2] in tasks[self._cells[key[:2]]] and key[3] < plan.repeats
        }
        self.remaining = len(self._wanted)
        self._trials = self._read()
        self._next: dict[str, Any] | None = None
        self._live: dict[str, dict[str, Any]] = {}

    def take(self, admit: Callable[[int], bool]) -> Lease | None:
        with self._original.reading():
            stored = self._next = self._next or next(self._trials, None)
        if stored is None or not admit(position := self._cells[stored["suite"], stored["arm"]]):
            return None
        lease = lease_for(self._plan, position, stored["task_id"], stored["repeat"])
        lease.script = Script(stored["messages"], stored.pop("user_turns"), stored["stop_reason"])
        self._live[lease.trial_id], self._next = stored, None
        self.remaining -= 1
        return lease

    def ended(self, lease: Lease, result: Row | ErrorRow) -> bool:
        """What the agent was told, what it cost and how long it took are those of the original."""
        stored = self._live.pop(lease.trial_id)
        result.started_at = stored["started_at"].timestamp()
        for name in _PAID:
            setattr(result, name, stored[name])
        if result.stop_reason:
            result.messages = stored["messages"].encode()
        if isinstance(result, Row):
            result.duration_s, result.queued_s = stored.get("duration_s"), stored.get("queued_s")
            result.restarts = stored.get("restarts", 0)
            result.timeline = stored["timeline"].encode() if "timeline" in stored else result.timeline
        return True

    def _read(self) -> Iterator[dict[str, Any]]:
        for dataset in self._stored:
            columns = [name for name in _KEY + _PAID + _TIMED + _PLAYED if name in dataset.schema.names]
            for batch in dataset.to_batches(
                columns, batch_size=512, batch_readahead=1, fragment_readahead=1, use_threads=False
            ):
                for position, key in enumerate(_keys(batch)):
                    if key in self._wanted:
                        self._wanted.remove(key)
                        yield batch.slice(position, 1).to_pylist()[0]


def _keys(batch: Any) -> Iterator[Key]:
    return zip(*(batch[name].to_pylist() for name in _KEY), strict=True)
