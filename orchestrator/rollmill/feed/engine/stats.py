"""A feed's counts."""

from collections import Counter
from dataclasses import dataclass, field

from rollmill.feed.groups import reward_of
from rollmill_workers.policy.tokens import read_verdicts
from rollmill_workers.rows import Row

_VERSIONS = 32


@dataclass
class Rewards:
    """Over scored trials, whether their groups were delivered or dropped. A mean is None before the first."""

    scored_trials: int = 0
    passes: int = 0
    total_reward: float = 0.0
    """The graders'."""
    total_training_reward: float = 0.0
    pass_rate: float | None = None
    mean_reward: float | None = None
    mean_training_reward: float | None = None

    def add(self, rows: list[Row]) -> None:
        self.scored_trials += len(rows)
        self.passes += sum(row.passed for row in rows)
        self.total_reward += sum(row.reward for row in rows)
        self.total_training_reward += sum(map(reward_of, rows))
        self.pass_rate, self.mean_reward = self.passes / self.scored_trials, self.total_reward / self.scored_trials
        self.mean_training_reward = self.total_training_reward / self.scored_trials


@dataclass
class Stats(Rewards):
    """Counts since the feed was opened. Evaluations are not in them."""

    by_suite: dict[str, Rewards] = field(default_factory=dict)
    by_version: dict[int, Rewards] = field(default_factory=dict)
    """For the latest versions. A trial counts for its own, as in a report."""
    delivered: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    """Groups, by the reason that their rows have in the `dropped` column."""
    retried_trials: int = 0
    forked_trials: int = 0
    """Those whose history was rewritten, so that they have several sequences."""
    untrainable_turns: Counter[str] = field(default_factory=Counter)
    ready: int = 0
    """Groups that wait for the trainer now."""
    unacknowledged: int = 0
    live_trials: int = 0
    policy_version: int = 0
    paused: bool = False
    stopped: str | None = None
    """Why the feed has stopped for good."""
    mix: dict[str, float] = field(default_factory=dict)
    """Each suite's share of the visits to come."""

    @property
    def drop_rate(self) -> float:
        """Of the groups that have finished, without those that the trainer took back by a rewind or the mix."""
        kept = self.delivered + self.ready + self.unacknowledged
        dropped = self.dropped.total() - self.dropped["rewound"] - self.dropped["held_out"]
        return dropped / ((kept + dropped) or 1)

    def count_rewards(self, rows: list[Row], version: int | None) -> None:
        """`version` is for a trial that has none. None keeps a group from before a rewind out of `by_version`."""
        if rows:
            self.add(rows)
            self.by_suite.setdefault(rows[0].suite, Rewards()).add(rows)
        if version is not None:
            for row in rows:
                own = version if row.policy_version is None else row.policy_version
                self.by_version.setdefault(own, Rewards()).add([row])
            while len(self.by_version) > _VERSIONS:
                del self.by_version[min(self.by_version)]

    def forget_after(self, version: int) -> None:
        self.by_version = {own: rewards for own, rewards in self.by_version.items() if own <= version}

    def count_turns(self, row: Row) -> int:
        """Return how many are trainable."""
        verdicts = read_verdicts(row.tokens) if row.tokens else []
        problems = [turn.problem for turn in verdicts if turn.problem]
        self.forked_trials += any(turn.forks for turn in verdicts)
        self.untrainable_turns.update(problems)
        return len(verdicts) - len(problems)
