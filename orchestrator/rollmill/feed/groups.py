"""What a trainer gets: groups of trials, whose turns are merged into masked token sequences."""

import math
from collections.abc import Iterable, Sequence
from statistics import mean

import msgspec
from msgspec import Struct

from rollmill_envs.grade import CheckResult
from rollmill_envs.protocol import Message
from rollmill_workers.policy.tokens import TurnRecord, read_records
from rollmill_workers.rows import Row

_ROUNDING = 1e-12


class TokenSequence(Struct):
    """Three lists of one length."""

    token_ids: list[int]
    loss_mask: list[int]
    """1 for a token that the policy sampled, with all the ids before it as its context."""
    logprobs: list[float]
    """0.0 where the mask is 0."""


class TurnInfo(Struct):
    policy_version: int | None
    finish: str
    output_tokens: int
    untrainable: str | None
    """Why its tokens are masked out."""
    sequence: int | None
    """Its output is `sequences[sequence].token_ids[start:end]`. None if that sequence had nothing to train on."""
    start: int
    end: int
    versions: list[tuple[int | None, int]]
    """Its tokens in order, as pairs of a policy version and a count: several if it went on after an abort."""


class Trial(Struct):
    trial_id: str
    reward: float
    """The one to train on: what the feed's `score` gave, or else `task_reward`."""
    advantage: float
    """The reward, less the mean of the group's."""
    passed: bool
    stop_reason: str
    policy_version: int | None
    """The oldest among its turns."""
    sequences: list[TokenSequence]
    """One, and one more for each side call and each time that the history was rewritten."""
    turns: list[TurnInfo]
    messages: list[Message]
    task_reward: float
    """What the suite's grader gave."""
    checks: list[CheckResult]
    metrics: dict[str, float]
    input_tokens: int | None
    """The agent's, summed over its calls. None where the server gave no count."""
    output_tokens: int | None


class Group(Struct):
    """The trials of one visit to a task."""

    group_id: int
    suite: str
    arm: str
    task_id: str
    policy_version: int
    """The oldest among its trials."""
    trials: list[Trial]


class _Graded(Struct):
    """The part of a row's `grade` that is delivered."""

    checks: list[CheckResult] = []


_read_grade = msgspec.json.Decoder(_Graded).decode


def reward_of(row: Row) -> float:
    return row.reward if row.training_reward is None else row.training_reward


def is_flat(rewards: Sequence[float]) -> bool:
    return math.isclose(min(rewards), max(rewards), rel_tol=_ROUNDING, abs_tol=_ROUNDING)


def make_group(group_id: int, policy_version: int, rows: list[Row]) -> Group:
    baseline = mean(map(reward_of, rows))  # exact, so that no sum overflows
    trials = [_trial(row, baseline) for row in rows]
    return Group(group_id, rows[0].suite, rows[0].arm, rows[0].task_id, policy_version, trials)


def read_sequences(tokens: bytes) -> list[TokenSequence]:
    """The sequences of a stored trial, from its `tokens` column."""
    return _merge(read_records(tokens))[0]


def _trial(row: Row, baseline: float) -> Trial:
    sequences, turns = _merge(read_records(row.tokens) if row.tokens else [])
    return Trial(
        trial_id=row.trial_id,
        reward=reward_of(row),
        advantage=reward_of(row) - baseline,
        passed=row.passed,
        stop_reason=row.stop_reason or "",
        policy_version=row.policy_version,
        sequences=sequences,
        turns=turns,
        messages=msgspec.json.decode(row.messages),
        task_reward=row.reward,
        checks=_read_grade(row.grade).checks,
        metrics=dict(row.metrics or {}),
        input_tokens=row.input_tokens,
        output_tokens=row.output_tokens,
    )


def _merge(records: Iterable[TurnRecord]) -> tuple[list[TokenSequence], list[TurnInfo]]:
    sequences = [current := TokenSequence([], [], [])]
    placed = []
    for turn in records:
        new_ids = turn.new_ids
        if turn.forks:
            # After a side call, the conversation that it interrupted goes on.
            prompt = current.token_ids[: turn.shared] + new_ids
            begun = (one for one in sequences if one.token_ids == prompt[: len(one.token_ids)])
            if (longest := max(begun, key=lambda one: len(one.token_ids), default=None)) is None:
                sequences.append(longest := TokenSequence([], [], []))
            current, new_ids = longest, prompt[len(longest.token_ids) :]
        _extend(current, new_ids)
        placed.append((turn, current, len(current.token_ids)))
        _extend(current, turn.output_ids, turn.logprobs)
    kept = [sequence for sequence in sequences if 1 in sequence.loss_mask]
    numbers = {id(sequence): number for number, sequence in enumerate(kept)}
    return kept, [_turn(turn, numbers.get(id(sequence)), start) for turn, sequence, start in placed]


def _turn(turn: TurnRecord, sequence: int | None, start: int) -> TurnInfo:
    size = len(turn.output_ids)
    versions = list(turn.spans or [(turn.policy_version, size)])
    return TurnInfo(turn.policy_version, turn.finish, size, turn.problem, sequence, start, start + size, versions)


def _extend(sequence: TokenSequence, ids: list[int], logprobs: list[float] | None = None) -> None:
    sequence.token_ids += ids
    sequence.loss_mask += [1 if logprobs else 0] * len(ids)
    sequence.logprobs += logprobs or [0.0] * len(ids)
