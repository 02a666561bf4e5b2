"""The feed as the coordinator's source of trials: it starts groups, gathers them and settles their fate. No I/O."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec import structs

from rollmill.feed.engine.pace import Pace
from rollmill.feed.engine.ready import ReadyGroups
from rollmill.feed.engine.records import Finished, Options, Position, Request, Stats
from rollmill.feed.engine.tasks import Tasks
from rollmill.feed.errors import FeedError, NoSignalError
from rollmill.runtime.schedule import lease_for, take_first
from rollmill.sweep.plan import Plan
from rollmill_workers.messages import Lease, Stored
from rollmill_workers.policy.tokens import read_verdicts
from rollmill_workers.rows import ErrorRow, Row
from rollmill_workers.trial.events import split_record

_FLAT = 1e-6
_PATIENCE = (100, 1000)
"""The default is two epochs, within these bounds."""
_BROKEN_GROUPS = 16
_RECENT_GROUPS = 200
_FEW_LOST, _SHARE_LOST = 3, 0.1
"""Errors that follow from what the policy did choose which groups are left. Past both, rewards would mislead."""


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
    doom: str | None = None
    """Why it will be dropped, whatever its rewards."""


class GroupScheduler:
    """`changed` is called when trials can be taken, and when anything that a trainer may wait for has happened."""

    open_ended = True

    def __init__(self, plan: Plan, options: Options, position: Position, changed: Callable[[], None]) -> None:
        self._plan, self._options, self._changed = plan, options, changed
        self.tasks = Tasks(plan)
        self._pace = Pace(options.max_staleness, options.batch_size, position.version)
        self._ready = ReadyGroups()
        self._next, self._next_id, self._redo = position.next, position.next_group_id, deque(position.pending)
        self._queue: deque[Lease] = deque()
        self._visits: dict[int, _Visit] = {}
        """By the `repeat` of each trial that is queued or live."""
        self._requested: deque[tuple[Request, int, int, str]] = deque()
        self._streaming = self._paused = False
        self._patience = options.patience or min(max(2 * self.tasks.size, _PATIENCE[0]), _PATIENCE[1])
        self._fruitless: Counter[str] = Counter()
        """Groups dropped since the last that had a signal."""
        self._lost: deque[bool] = deque(maxlen=_RECENT_GROUPS)
        self._last_error = ""
        self._newest_scored = -1
        self._since_restart, self._excused_before = _RECENT_GROUPS, 0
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
                visit.doom = visit.doom or "error"  # a second draw, which it got for what it did
        else:
            self._last_error = f"task {lease.task_id}, {result.kind}: {result.error}"
            visit.failures[lease.repeat] += 1
            if not self._is_outage(visit, lease.repeat, result):
                visit.own_failures.add(lease.repeat)
            if not visit.doom and visit.failures[lease.repeat] <= self._options.retries and result.kind != "crash":
                self._stats.retried_trials += 1
                stored = Stored("resume", split_record(result.record)) if result.record else None
                self._queue.appendleft(structs.replace(lease, stored=stored))
                self._changed()
                return True
            visit.doom = visit.doom or "error"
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
        if self._biased:
            lost, recent = sum(self._lost), len(self._lost)
            self._lost.clear()
            raise FeedError(
                f"{lost} of the last {recent} groups were lost or restarted after errors that may follow from what the "
                f"policy did, so the feed is no fair sample. The last error: {self._last_error}"
            )
        self._streaming = True
        group = self._ready.lend() if len(self._ready) else None
        self._pace.asked(served=group is not None)
        self._admit()
        if group is None and self.can_answer:
            raise self._give_up()
        return group

    def deliver(self) -> Finished | None:
        if group := self.lend():
            self.acknowledge(group.id)
        return group

    @property
    def can_answer(self) -> bool:
        """Whether `lend` would give a group or raise."""
        return bool(len(self._ready)) or self._biased or (self._hopeless and not self._open_positions())

    def acknowledge(self, group_id: int) -> bool:
        lent = self._ready.lent.pop(group_id, None)
        groups = [lent] if lent else self._ready.remove_ready(lambda group: group.id == group_id)
        for group in groups:
            self._settle(group.rows, None)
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
        tasks = [self.tasks.find(name) for name in names]
        request = Request(size, [None] * len(tasks), len(tasks), context)
        self._requested.extend((request, slot, *task) for slot, task in enumerate(tasks))
        self._admit()
        return request

    def end_request(self, request: Request) -> None:
        """Its groups count as delivered only if all of them are there."""
        if request.left:
            request.failure = request.failure or "it was cancelled"
            self._requested = deque(entry for entry in self._requested if entry[0] is not request)
        for group in filter(None, request.groups):
            self._settle(group.rows, "abandoned" if request.left else None)

    def context_of(self, repeat: int) -> Any:
        request = self._visits[repeat].request
        return request and request.context

    def steer(self, version: int, paused: bool) -> None:
        if version < self._pace.version:  # The trainer went back to a checkpoint.
            for visit in self._visits.values():
                visit.doom = visit.doom if visit.request else "rewound"
        self._pace.advance(version)
        self._paused = paused
        for group in self._ready.remove_ready(lambda group: self._objection(group) is not None):
            self._settle(group.rows, self._objection(group))
        self._admit(news=True)

    def stats(self) -> Stats:
        stats = self._stats
        stats.ready, stats.live_trials, stats.policy_version = len(self._ready), len(self._visits), self._pace.version
        stats.unacknowledged = len(self._ready.lent)
        return stats

    # The store's side

    def restore(self, groups: Iterable[Finished]) -> None:
        """Take in the groups that an earlier process did not deliver."""
        pending = set(self._redo)
        for group in groups:
            if group.position in pending and group.newest_version <= self._pace.version:
                pending.remove(group.position)
                self._offer(group)
            else:
                self._settle(group.rows, "rewound")
        self._redo = deque(sorted(pending))

    def position(self) -> Position:
        waiting = {group.position for group in self._ready if group.position is not None}
        pending = sorted({*self._redo, *self._open_positions(), *waiting})
        return Position(self.tasks.order_id, self._pace.version, self._next, pending, self._next_id)

    def undelivered(self) -> list[Finished]:
        return list(self._ready)

    def drain(self) -> list[Row]:
        """The rows whose fate has been settled since the last call."""
        rows, self._settled = self._settled, []
        return rows

    def close(self) -> None:
        """What there is of unfinished groups is stored; their positions stay pending."""
        for visit in dict.fromkeys(self._visits.values()):
            if visit.rows:
                self._settle(visit.rows, "unfinished")

    def _admit(self, *, news: bool = False) -> None:
        while not self._paused:
            if self._requested:
                if not self._fits(self._requested[0][0].size):
                    break
                request, slot, cell, task_id = self._requested.popleft()
                visit = _Visit(self._next_id, self._pace.version, request.size, request=request, slot=slot)
            elif self._stream_has_room():
                position = self._redo.popleft() if self._redo else self._next
                self._next = max(self._next, position + 1)
                cell, task_id = self.tasks.at(position)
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
        if not (self._streaming and self._fits(size)) or self._hopeless:
            return False
        most = self._options.max_ready or max(self._plan.job.run.concurrency // size, self._pace.batch_size or 1)
        return ready < most and self._pace.has_room(ready)

    def _finish(self, visit: _Visit) -> None:
        rows = sorted(visit.rows, key=lambda row: row.repeat)
        trainable = sum(map(self._count_turns, rows))
        versions = (row.policy_version for row in rows if row.policy_version is not None)
        group = Finished(visit.id, visit.position, min(versions, default=visit.version), self._pace.version, rows)
        if request := visit.request:
            if visit.doom and not request.failure:
                request.failure = f"a trial failed {self._options.retries + 1} times; {self._last_error}"
            if request.failure:
                self._settle(rows, visit.doom or "abandoned")
            else:
                request.groups[visit.slot] = group
                request.left -= 1
            return
        reason = visit.doom or (self._flatness(rows) if trainable else "untrainable")
        self._lost.append(self._was_drawn_again(visit) or (reason == "error" and bool(visit.own_failures)))
        self._pace.closed(visit.version, useful=reason is None)
        if reason is None:
            self._fruitless.clear()
            self._offer(group)
        else:
            self._fruitless[reason] += reason != "rewound"
            self._settle(rows, reason)

    def _was_drawn_again(self, visit: _Visit) -> bool:
        """Restarts are excused for one interruption, as a lost worker. If they go on, episodes may be causing them."""
        self._since_restart += 1
        if not any(row.restarts for row in visit.rows):
            return False
        if self._since_restart > _RECENT_GROUPS:
            self._excused_before = self._next_id
        self._since_restart = 0
        return visit.id >= self._excused_before

    def _count_turns(self, row: Row) -> int:
        """Return how many are trainable."""
        verdicts = read_verdicts(row.tokens) if row.tokens else []
        problems = [turn.problem for turn in verdicts if turn.problem]
        self._stats.scored_trials += 1
        self._stats.forked_trials += any(turn.forks for turn in verdicts)
        self._stats.untrainable_turns.update(problems)
        return len(verdicts) - len(problems)

    def _flatness(self, rows: list[Row]) -> str | None:
        rewards = [row.reward for row in rows]
        if not self._options.drop_flat or max(rewards) - min(rewards) > _FLAT:
            return None
        return "all_pass" if all(row.passed for row in rows) else "flat" if rewards[0] else "all_fail"

    def _objection(self, group: Finished) -> str | None:
        if group.newest_version > self._pace.version:
            return "rewound"
        return "stale" if self._pace.is_stale(group.oldest_version) else None

    def _offer(self, group: Finished) -> None:
        if reason := self._objection(group):
            self._settle(group.rows, reason)
        else:
            self._ready.add(group)

    def _settle(self, rows: list[Row], dropped: str | None) -> None:
        for row in rows:
            row.dropped = dropped
        self._settled += rows
        if dropped:
            self._stats.dropped[dropped] += 1
        else:
            self._stats.delivered += 1

    def _open_positions(self) -> set[int]:
        return {visit.position for visit in self._visits.values() if visit.position is not None}

    @property
    def _biased(self) -> bool:
        return (lost := self._lost.count(True)) >= _FEW_LOST and lost > _SHARE_LOST * len(self._lost)

    @property
    def _hopeless(self) -> bool:
        return self._fruitless.total() >= self._patience or self._only_broken >= _BROKEN_GROUPS

    @property
    def _only_broken(self) -> int:
        broken = self._fruitless["error"] + self._fruitless["untrainable"]
        return broken if broken == self._fruitless.total() else 0

    def _give_up(self) -> Exception:
        """Asking again starts afresh, so a trainer can first change what was wrong."""
        counts = ", ".join(f"{count:,} {reason}" for reason, count in self._fruitless.most_common() if count)
        summary = f"{self._fruitless.total():,} groups in a row gave no signal ({counts})."
        reason = self._fruitless.most_common(1)[0][0]
        self._fruitless.clear()
        self._streaming = False
        if reason == "error":
            return FeedError(f"{summary} The last error: {self._last_error}")
        if reason == "untrainable":
            problems = "; ".join(self._stats.untrainable_turns) or "every prompt overflowed the context"
            return FeedError(f"{summary} No turn could be trained on: {problems}.")
        advice = "The policy has mastered these tasks: add harder ones"
        if reason != "all_pass":
            advice = "Add easier tasks, give partial credit, or raise group_size"
        return NoSignalError(f"{summary} {advice}; or raise `patience`, or pass drop_flat=False.")
