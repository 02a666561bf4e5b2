"""The feed as the coordinator's source of trials: it starts groups, gathers them and settles their fate. No I/O."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from msgspec import structs

from rollmill.feed.engine.health import Health
from rollmill.feed.engine.mix import Mix
from rollmill.feed.engine.order import Order
from rollmill.feed.engine.pace import Pace
from rollmill.feed.engine.ready import ReadyGroups
from rollmill.feed.engine.records import Finished, Options, Position, Request
from rollmill.feed.engine.scoring import Scorer
from rollmill.feed.engine.stats import Stats
from rollmill.feed.engine.tasks import Cycle, Tasks
from rollmill.feed.errors import FeedError
from rollmill.feed.groups import is_flat, reward_of
from rollmill.feed.samplers import Sampler
from rollmill.runtime.schedule import lease_for, take_first
from rollmill.sweep.plan import Plan
from rollmill_workers.messages import Lease, Stored
from rollmill_workers.rows import ErrorRow, Row
from rollmill_workers.trial.events import split_record


class Controls(NamedTuple):
    """What the trainer shapes the stream with."""

    options: Options
    mix: Mix
    sampler: Sampler | None
    scorer: Scorer | None


@dataclass(eq=False)
class _Visit:
    """A group under way."""

    id: int
    version: int
    left: int
    position: int | None = None
    request: Request | None = None
    slot: int = 0
    rows: list[Row] = field(default_factory=list)
    failures: Counter[int] = field(default_factory=Counter)
    own_failures: set[int] = field(default_factory=set)
    """Trials that failed in a way that the policy may have brought about."""
    failing_since: dict[int, int] = field(default_factory=dict)
    """For each trial that has met an outage, the first trial to be queued after that."""
    dropped: str | None = None
    """Why it will be dropped, whatever its rewards."""


class GroupScheduler:
    """`changed` is called when trials can be taken, and when anything that a trainer may wait for has happened."""

    open_ended = True

    def __init__(self, plan: Plan, controls: Controls, position: Position, changed: Callable[[], None]) -> None:
        options, mix, sampler, self._scorer = controls
        self._plan, self._options, self._changed = plan, options, changed
        self._tasks = Tasks(plan)
        self._health = Health(options.patience, Cycle(plan, mix.trained).size)
        self._order = Order(plan, mix, sampler, position, self._fail)
        self._pace = Pace(options.max_staleness, options.batch_size, position.version)
        self._ready = ReadyGroups()
        self._next_id = position.next_group_id
        self._queue: deque[Lease] = deque()
        self._visits: dict[int, _Visit] = {}
        """By the `repeat` of each trial that is queued or live."""
        self._scoring: set[_Visit] = set()
        self._requested: deque[tuple[Request, int, int, str]] = deque()
        self._streaming = self._paused = False
        self._newest_scored = -1
        self._stats = Stats()
        self._settled: list[Row] = []

    # The coordinator's side

    @property
    def remaining(self) -> int:
        return len(self._queue)

    def take(self, admit: Callable[[int], bool]) -> Lease | None:
        return take_first(self._queue, admit)

    def ended(self, lease: Lease, result: Row | ErrorRow) -> bool:
        visit = self._visits[lease.repeat]
        if isinstance(result, Row):
            result.group_id = visit.id
            visit.rows.append(result)
            self._newest_scored = max(self._newest_scored, lease.repeat)
            if result.restarts and lease.repeat in visit.own_failures:
                visit.dropped = visit.dropped or "error"  # a second draw, which it got for what it did
        else:
            self._health.last_error = f"task {lease.task_id}, {result.kind}: {result.error}"
            visit.failures[lease.repeat] += 1
            if not self._is_outage(visit, lease.repeat, result):
                visit.own_failures.add(lease.repeat)
            replayable = result.kind not in ("crash", "parse")  # A turn that was not read is not on record.
            if not visit.dropped and visit.failures[lease.repeat] <= self._options.retries and replayable:
                self._stats.retried_trials += 1
                stored = Stored("resume", split_record(result.record)) if result.record else None
                self._queue.appendleft(structs.replace(lease, stored=stored))
                self._changed()
                return True
            visit.dropped = visit.dropped or "error"
        del self._visits[lease.repeat]
        visit.left -= 1
        if not visit.left:
            self._finish(visit)
        self._admit(news=not visit.left)
        return isinstance(result, ErrorRow)

    def _is_outage(self, visit: _Visit, repeat: int, error: ErrorRow) -> bool:
        """Whether the error says nothing of the episode. A grader may call its judge only on some episodes."""
        if not error.outage or error.kind == "judge_endpoint":
            return False
        if error.record is None:  # the policy has done nothing yet
            return True
        # An endpoint that has served a whole other trial since this one first failed is not down.
        return self._newest_scored < visit.failing_since.setdefault(repeat, self._next_id)

    # The trainer's side

    def lend(self) -> Finished | None:
        """The next group, if there is one. It stays the feed's until it is acknowledged."""
        if self._health.unsound:
            raise self._health.unsound_error()
        self._streaming = True
        group = self._ready.lend() if len(self._ready) else None
        self._pace.asked(served=group is not None)
        self._admit()
        if group is None and self._exhausted:
            self._streaming = False
            raise self._health.give_up(self._stats.untrainable_turns)
        return group

    def deliver(self) -> Finished | None:
        if group := self.lend():
            self.acknowledge(group.id)
        return group

    @property
    def can_answer(self) -> bool:
        """Whether `lend` would give a group or raise."""
        return bool(len(self._ready)) or self._health.unsound or self._exhausted

    @property
    def _exhausted(self) -> bool:
        return self._health.hopeless and all(visit.request for visit in self._under_way())

    def acknowledge(self, group_id: int) -> bool:
        lent = self._ready.lent.pop(group_id, None)
        groups = [lent] if lent else self._ready.remove_ready(lambda group: group.id == group_id)
        for group in groups:
            self._settle(group, None)
        return bool(groups)

    def take_back(self, group_id: int) -> None:
        if group := self._ready.lent.pop(group_id, None):
            self._offer(group)
            self._admit(news=True)

    def keep_if_fresh(self, group_id: int) -> bool:
        if group_id in self._ready.lent and self._objection(self._ready.lent[group_id]):
            self.take_back(group_id)
        return group_id in self._ready.lent

    def request(self, names: Sequence[str], size: int, context: Any) -> Request:
        tasks = [self._tasks.find(name) for name in names]
        for task in tasks:
            self.mix.check_rollout(*task)
        request = Request(size, [None] * len(tasks), len(tasks), context)
        self._requested.extend((request, slot, *task) for slot, task in enumerate(tasks))
        self._admit()
        return request

    def end_request(self, request: Request) -> None:
        """Its groups count as delivered only if all of them are there."""
        if request.left:
            request.failure = request.failure or FeedError("the rollout was cancelled")
            self._requested = deque(entry for entry in self._requested if entry[0] is not request)
        for group in filter(None, request.groups):
            self._settle(group, "abandoned" if request.left else None)

    def context_of(self, repeat: int) -> Any:
        request = self._visits[repeat].request
        return request and request.context

    def steer(self, version: int, paused: bool) -> None:
        if version < self._pace.version:  # The trainer went back to a checkpoint.
            self._stats.forget_after(version)
            for visit in self._under_way():
                visit.dropped = visit.dropped if visit.request else "rewound"
        self._pace.advance(version)
        self._paused = paused
        self._drop_unfit()

    def forget_errors(self) -> None:
        self._health.forget_errors()

    @property
    def mix(self) -> Mix:
        return self._order.mix

    def set_mix(self, weights: Mapping[str, float]) -> None:
        self._order.follow(self.mix.changed(weights))
        self._drop_unfit()

    def stats(self) -> Stats:
        """A copy, which any thread may keep."""
        counts = self._stats
        return replace(
            counts,
            by_suite={suite: copy(rewards) for suite, rewards in counts.by_suite.items()},
            by_version={version: copy(rewards) for version, rewards in counts.by_version.items()},
            dropped=counts.dropped.copy(),
            untrainable_turns=counts.untrainable_turns.copy(),
            ready=len(self._ready),
            unacknowledged=len(self._ready.lent),
            live_trials=len(self._visits),
            policy_version=self._pace.version,
            paused=self._paused,
            mix={suite: self.mix.shares.get(suite, 0.0) for suite in self.mix.suites},
        )

    # The store's side

    def restore(self, groups: Iterable[Finished]) -> None:
        """Take in the groups that an earlier process did not deliver."""
        for group in groups:
            scored_alike = (group.rows[0].training_reward is None) == (self._scorer is None)
            if scored_alike and group.newest_version <= self._pace.version and self._order.adopt(group):
                self._order.observe(group)
                self._offer(group)
            else:
                self._store(group.rows, "rewound")

    def position(self) -> Position:
        return structs.replace(self._order.position(), version=self._pace.version, next_group_id=self._next_id)

    def undelivered(self) -> list[Finished]:
        return list(self._ready)

    def drain(self) -> list[Row]:
        """The rows whose fate has been settled since the last call."""
        rows, self._settled = self._settled, []
        return rows

    def close(self) -> None:
        """What there is of unfinished groups is stored; their positions stay pending."""
        if self._scorer:
            self._scorer.close()
        for visit in self._under_way():
            if visit.rows:
                self._store(visit.rows, "unfinished")

    def _admit(self, *, news: bool = False) -> None:
        while not self._paused:
            if self._requested:
                if not self._fits(self._requested[0][0].size):
                    break
                request, slot, cell, task_id = self._requested.popleft()
                visit = _Visit(self._next_id, self._pace.version, request.size, request=request, slot=slot)
            elif self._stream_has_room() and (taken := self._order.take()):
                position, cell, task_id = taken
                visit = _Visit(self._next_id, self._pace.version, self._options.group_size, position)
                self._pace.opened(visit.version)
            else:
                break
            self._next_id += visit.left
            for repeat in range(visit.id, self._next_id):
                self._visits[repeat] = visit
                self._queue.append(lease_for(self._plan, cell, task_id, repeat))
            news = True
        if news:
            self._changed()

    def _fits(self, size: int) -> bool:
        """A group waits until all of its trials can start."""
        return not self._visits or len(self._visits) + size <= self._plan.job.run.concurrency

    def _stream_has_room(self) -> bool:
        size, ready = self._options.group_size, len(self._ready)
        if not (self._streaming and self._fits(size)) or self._health.hopeless or self._health.failure:
            return False
        most = self._options.max_ready or max(self._plan.job.run.concurrency // size, self._pace.batch_size or 1)
        return ready + len(self._scoring) < most and self._pace.has_room(ready)

    def _finish(self, visit: _Visit) -> None:
        rows = sorted(visit.rows, key=lambda row: row.repeat)
        if not sum(map(self._stats.count_turns, rows)) and not visit.request:
            visit.dropped = visit.dropped or "untrainable"
        versions = (row.policy_version for row in rows if row.policy_version is not None)
        group = Finished(visit.id, visit.position, min(versions, default=visit.version), self._pace.version, rows)
        if self._scorer and not visit.dropped:
            self._scoring.add(visit)
            self._scorer.start(group, partial(self._scored, visit, group))
        else:
            self._decide(visit, group)

    def _scored(self, visit: _Visit, group: Finished, failure: FeedError | None) -> None:
        self._scoring.remove(visit)
        if failure:
            visit.dropped, self._health.last_error = "error", str(failure)
            if visit.request:
                visit.request.failure = visit.request.failure or failure
            else:
                self._fail(failure)
        self._decide(visit, group)
        self._admit(news=True)

    def _decide(self, visit: _Visit, group: Finished) -> None:
        rows, health = group.rows, self._health
        self._stats.count_rewards(rows, None if visit.dropped == "rewound" else group.oldest_version)
        if request := visit.request:
            if visit.dropped and not request.failure:
                cause = f"a trial failed {max(visit.failures.values(), default=0)} times; {health.last_error}"
                request.failure = FeedError(f"the rollout is incomplete: {cause}")
            if request.failure:
                self._settle(group, visit.dropped or "abandoned")
            else:
                request.groups[visit.slot] = group
                request.left -= 1
            return
        if not visit.dropped:
            self._order.observe(group)
        reason = visit.dropped or self._flatness(rows)
        drawn_again = health.blames_restart(visit.id, self._next_id, restarted=any(row.restarts for row in rows))
        health.note(reason, lost=drawn_again or (reason == "error" and bool(visit.own_failures)))
        self._pace.closed(visit.version, useful=reason is None)
        if reason is None:
            self._offer(group)
        else:
            self._settle(group, reason)

    def _fail(self, failure: FeedError) -> None:
        self._health.failure = self._health.failure or failure
        self._changed()

    def _flatness(self, rows: list[Row]) -> str | None:
        if not (self._options.drop_flat and is_flat([reward_of(row) for row in rows])):
            return None
        return "all_pass" if all(row.passed for row in rows) else "flat" if any(r.reward for r in rows) else "all_fail"

    def _objection(self, group: Finished) -> str | None:
        if group.newest_version > self._pace.version:
            return "rewound"
        if group.position is not None and not self._order.is_trained(group.position):
            return "held_out"
        return "stale" if self._pace.is_stale(group.oldest_version) else None

    def _offer(self, group: Finished) -> None:
        if reason := self._objection(group):
            self._settle(group, reason)
        else:
            self._ready.add(group)

    def _drop_unfit(self) -> None:
        for group in self._ready.remove_ready(lambda group: self._objection(group) is not None):
            self._settle(group, self._objection(group))
        self._admit(news=True)

    def _settle(self, group: Finished, dropped: str | None) -> None:
        if group.position is not None:
            self._order.close(group.position)
        self._store(group.rows, dropped)

    def _store(self, rows: list[Row], dropped: str | None) -> None:
        for row in rows:
            row.dropped = dropped
        self._settled += rows
        if dropped:
            self._stats.dropped[dropped] += 1
        else:
            self._stats.delivered += 1

    def _under_way(self) -> list[_Visit]:
        return [*dict.fromkeys(self._visits.values()), *self._scoring]
