"""What the adapters share: a trial as a prompt and a response, and a feed for one of a trainer's processes."""

import os
from collections.abc import Mapping, Sequence
from itertools import groupby
from math import gcd
from typing import Any, Literal, NamedTuple, get_args

from rollmill.feed.api import Feed
from rollmill.feed.errors import FeedError
from rollmill.feed.groups import TokenSequence, Trial
from rollmill.feed.token_policy import TokenRequest
from rollmill.sweep.load import SweepSource, load_sweep
from rollmill_envs.errors import InputError

ForkRule = Literal["first", "last", "most_tokens"]


class Split(NamedTuple):
    """A sequence, cut before its first sampled token. The last three lists have one length."""

    prompt_ids: list[int]
    response_ids: list[int]
    mask: list[int]
    logprobs: list[float]


class Routing:
    """The experts that an engine chose. A reply has them for its prompt too, so a sequence needs its last reply's."""

    def __init__(self) -> None:
        self._by_ids: dict[tuple[str, int], Any] = {}
        self._latest: dict[str, tuple[int, int]] = {}

    def add(self, request: TokenRequest, output_ids: Sequence[int], experts: Any) -> None:
        if experts is None:
            return
        length, key = self._latest.get(request.session, (0, 0))
        if hash(tuple(request.prompt_ids[:length])) == key:
            self._by_ids.pop((request.session, key), None)
        ids = (*request.prompt_ids, *output_ids)
        self._latest[request.session] = len(ids), hash(ids)
        self._by_ids[request.session, hash(ids)] = experts

    def of(self, split: Split) -> Any:
        key = hash((*split.prompt_ids, *split.response_ids))
        found = (self._by_ids.get((session, key)) for session in self._latest)
        return next((experts for experts in found if experts is not None), None)


def setting(config: Any, name: str, default: Any = None) -> Any:
    """The value at a dotted name in a trainer's configuration, whether that is made of mappings or of objects."""
    for part in name.split("."):
        config = config.get(part) if isinstance(config, Mapping) else getattr(config, part, None)
    return default if config is None else config


def refuse_changes(config: Any, section: str, fixed: Mapping[str, tuple[Any, str]]) -> None:
    """`fixed` has, for each setting that cannot be honoured, its default and the reason."""
    for name, (default, reason) in fixed.items():
        if (value := setting(config, name, default)) != default:
            raise InputError(f"{section}.{name}={value!r} cannot be honoured, as {reason}. Leave it at {default!r}.")


def with_step_limit(options: Mapping[str, Any], steps: int | None) -> dict[str, Any]:
    """Options for `Feed`, with the trainer's limit on the policy's turns."""
    limit = {"agent.max_steps": steps} if steps else {}
    return {**options, "overrides": {**(options.get("overrides") or {}), **limit}}


def splits(trial: Trial) -> list[Split]:
    """Trainers want a row even for a trial with nothing to train on. It gets one masked token."""
    return [_split(sequence) for sequence in trial.sequences] or [Split([0], [0], [0], [0.0])]


def only_split(trial: Trial, on_fork: ForkRule | None) -> Split:
    found = splits(trial)
    if len(found) > 1 and on_fork is None:
        raise FeedError(
            f"trial {trial.trial_id} has {len(found)} sequences, as its chat template or its environment rewrote the "
            "history, and this trainer takes one. Use a template that keeps old turns, or name the sequence to train "
            f"on: on_fork={' or '.join(map(repr, get_args(ForkRule)))}."
        )
    if on_fork == "most_tokens":
        return max(found, key=lambda split: sum(split.mask))
    return found[-1 if on_fork == "last" else 0]


def check_rule(on_fork: ForkRule | None) -> ForkRule | None:
    if on_fork not in (None, *get_args(ForkRule)):
        raise InputError(f"on_fork: should be one of {', '.join(get_args(ForkRule))}, not {on_fork!r}.")
    return on_fork


def as_groups(task_ids: Sequence[str]) -> tuple[list[str], int]:
    """Arguments for `rollout` that give one trial for each of `task_ids`, in order, in groups as large as can be."""
    size = gcd(*(len(list(run)) for _, run in groupby(task_ids))) or 1
    return list(task_ids[::size]), size


def task_id_in(row: Mapping[str, Any]) -> str:
    for record in (row, row.get("extra_info") or {}):
        if record.get("task_id") is not None:
            return str(record["task_id"])
    raise InputError("each row of the dataset needs a `task_id`, as a column or in `extra_info`.")


def feed_for_process(
    sweep: SweepSource, out: str | os.PathLike[str], number: int | None, options: Mapping[str, Any]
) -> Feed:
    """Each of several processes needs a directory of its own, and a seed: or they would all draw the same samples."""
    if options.get("sampler") is not None:
        raise InputError("sampler: this trainer chooses its own tasks, from its dataset.")
    if number is None:
        return Feed(sweep, out=out, **options)
    loaded = load_sweep(sweep, options.get("overrides"))
    own = {**options, "overrides": {"seed": (loaded.seed + (number << 20)) % 2**63}}
    return Feed(loaded, out=f"{os.fspath(out).rstrip('/')}/process-{number}", **own)


def _split(sequence: TokenSequence) -> Split:
    start = sequence.loss_mask.index(1)
    ids = sequence.token_ids
    return Split(ids[:start], ids[start:], sequence.loss_mask[start:], sequence.logprobs[start:])
