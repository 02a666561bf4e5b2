"""What a trainer gets: groups of trials, whose turns are merged into masked token sequences."""

from collections.abc import Iterable
from statistics import fmean

import msgspec
from msgspec import Struct

from rollmill_envs.protocol import Message
from rollmill_workers.policy.tokens import TurnRecord, read_records
from rollmill_workers.rows import Row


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
    versions: list[tuple[int | None, int]]
    """Its tokens in order, as pairs of a policy version and a count. There are several if it went on after an abort."""


class Trial(Struct):
    trial_id: str
    reward: float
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


class Group(Struct):
    """The trials of one visit to a task."""

    group_id: int
    suite: str
    arm: str
    task_id: str
    policy_version: int
    """The oldest among its trials."""
    trials: list[Trial]


def make_group(group_id: int, policy_version: int, rows: list[Row]) -> Group:
    baseline = fmean(row.reward for row in rows)
    trials = [_trial(row, baseline) for row in rows]
    return Group(group_id, rows[0].suite, rows[0].arm, rows[0].task_id, policy_version, trials)


def read_sequences(tokens: bytes) -> list[TokenSequence]:
    """The sequences of a stored trial, from its `tokens` column."""
    return _merge(read_records(tokens))


def _trial(row: Row, baseline: float) -> Trial:
    records = read_records(row.tokens) if row.tokens else []
    return Trial(
        trial_id=row.trial_id,
        reward=row.reward,
        advantage=row.reward - baseline,
        passed=row.passed,
        stop_reason=row.stop_reason or "",
        policy_version=row.policy_version,
        sequences=_merge(records),
        turns=list(map(_turn, records)),
        messages=msgspec.json.decode(row.messages),
    )


def _turn(turn: TurnRecord) -> TurnInfo:
    versions = list(turn.spans or [(turn.policy_version, len(turn.output_ids))])
    return TurnInfo(turn.policy_version, turn.finish, len(turn.output_ids), turn.problem, versions)


def _merge(records: Iterable[TurnRecord]) -> list[TokenSequence]:
    sequences = [current := TokenSequence([], [], [])]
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
        _extend(current, turn.output_ids, turn.logprobs)
    return [sequence for sequence in sequences if 1 in sequence.loss_mask]


def _extend(sequence: TokenSequence, ids: list[int], logprobs: list[float] | None = None) -> None:
    sequence.token_ids += ids
    sequence.loss_mask += [1 if logprobs else 0] * len(ids)
    sequence.logprobs += logprobs or [0.0] * len(ids)
