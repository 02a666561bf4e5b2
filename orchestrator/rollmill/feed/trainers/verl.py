"""rollmill as one of verl's agent loops. Only `verl_loop` imports verl."""

import math
import os
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from rollmill.feed.api import Feed
from rollmill.feed.errors import FeedError
from rollmill.feed.groups import Trial
from rollmill.feed.template import end_text
from rollmill.feed.token_policy import Sample, TokenPolicy, TokenRequest
from rollmill.feed.trainers.common import (
    ForkRule,
    Routing,
    check_rule,
    feed_for_process,
    only_split,
    refuse_changes,
    setting,
    splits,
    task_id_in,
    with_step_limit,
)
from rollmill.sweep.load import SweepSource

_OWN_TOOLS = "the suite runs its tools by its own rules"
_FIXED = {
    "multi_turn.max_parallel_calls": (1, _OWN_TOOLS),
    "multi_turn.max_tool_response_length": (256, _OWN_TOOLS),
    "multi_turn.tool_response_truncate_side": ("middle", _OWN_TOOLS),
    "full_determinism": (False, "each of verl's workers draws a seed of its own"),
    "ignore_eos": (False, "a turn must end with the model's own end token"),
}
_SUMMED = ("spec_num_draft_tokens", "spec_num_accepted_tokens", "spec_num_verify_steps")


@dataclass
class _Trajectory:
    sampling_params: Mapping[str, Any]
    versions: list[int] = field(default_factory=list)
    """Of the weights that the server says it used."""
    extra_fields: dict[str, Any] = field(default_factory=dict)
    preempted: list[int] = field(default_factory=list)
    routing: Routing = field(default_factory=Routing)

    def note(self, output: Any) -> int | None:
        """Return the oldest version that the output was sampled under."""
        extra = output.extra_fields
        steps = (extra.get(name) for name in ("min_global_steps", "max_global_steps", "global_steps"))
        versions = [step for step in steps if step is not None]
        self.versions += versions
        sums = {name: self.extra_fields.get(name, 0) + int(extra[name]) for name in _SUMMED if name in extra}
        self.extra_fields = (self.extra_fields or dict(extra)) | sums
        if (count := getattr(output, "num_preempted", None)) is not None:
            self.preempted.append(count)
        return min(versions, default=None)


class Trajectories:
    """One process's feed. verl makes a new agent loop for each trajectory, and those share this."""

    def __init__(
        self,
        sweep: SweepSource,
        server: Any,
        tokenizer: Any,
        *,
        out: str | os.PathLike[str],
        prompt_length: int,
        response_length: int,
        engine: str = "vllm",
        rollout_config: Any = None,
        stop_token_ids: Sequence[int] = (),
        on_fork: ForkRule | None = None,
        parse: Any = None,
        template_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        refuse_changes(rollout_config, "actor_rollout_ref.rollout", _FIXED)
        self._stop_ids, self._window = list(stop_token_ids), setting(rollout_config, "max_model_len", math.inf)
        # verl stops at the reply that follows its last round of tool results.
        replies, rounds = (setting(rollout_config, f"multi_turn.max_{role}_turns") for role in ("assistant", "user"))
        options = with_step_limit(options, min(filter(None, (replies, rounds and rounds + 1)), default=None))
        self._server, self._on_fork = server, check_rule(on_fork)
        self._tokenizer, self._prompt_length = tokenizer, prompt_length
        self._seed_field = "sampling_seed" if engine == "sglang" else "seed"
        options["policy"] = TokenPolicy(
            self._sample,
            tokenizer,
            parse=parse,
            max_response_tokens=response_length,
            template_options=template_options or {},
        )
        # verl does not tell a loop which of its workers it is in.
        self.feed: Feed = feed_for_process(sweep, out, secrets.randbits(32), options)
        self.feed.__enter__()

    async def run(self, sampling_params: Mapping[str, Any], row: Mapping[str, Any]) -> dict[str, Any]:
        """The fields of an `AgentLoopOutput`."""
        return (await self.outputs(sampling_params, row, several=False))[0]

    async def outputs(
        self, sampling_params: Mapping[str, Any], row: Mapping[str, Any], *, several: bool
    ) -> list[dict[str, Any]]:
        """With `several`, one for each sequence unless `on_fork` names one."""
        trajectory, started = _Trajectory(sampling_params), time.monotonic()
        (group,) = await self.feed.rollout([task_id_in(row)], 1, context=trajectory)
        (trial,) = group.trials
        found = splits(trial) if several and not self._on_fork else [only_split(trial, self._on_fork)]
        if (length := len(found[0].prompt_ids)) > self._prompt_length:
            raise FeedError(
                f"task {group.task_id} has a prompt of {length:,} tokens, and cutting it would change "
                f"what the response was sampled from. Raise data.max_prompt_length from {self._prompt_length:,}."
            )
        extra = trajectory.extra_fields | {"turn_scores": [], "tool_rewards": [], "rollmill_trial_id": trial.trial_id}
        extra["reward_extra_info"] = {"acc": float(trial.passed)}
        if trajectory.versions:
            extra |= {"min_global_steps": min(trajectory.versions), "max_global_steps": max(trajectory.versions)}
        preempted = sum(trajectory.preempted) if trajectory.preempted else -1
        return [
            {
                "prompt_ids": split.prompt_ids,
                "response_ids": split.response_ids,
                "response_mask": split.mask,
                "response_logprobs": split.logprobs if sampling_params.get("logprobs", True) else None,
                "routed_experts": trajectory.routing.of(split),
                "reward_score": trial.reward,
                "num_turns": _turns(trial),
                "metrics": {"generate_sequences": time.monotonic() - started, "num_preempted": preempted},
                "extra_fields": dict(extra),
            }
            for split in found
        ]

    async def _sample(self, request: TokenRequest) -> Sample:
        trajectory: _Trajectory = request.context
        if len(request.prompt_ids) >= self._window:
            return Sample([], [], "overflow")
        settings = {**trajectory.sampling_params, "max_tokens": request.max_tokens, "logprobs": True}
        if stop_ids := sorted({*(settings.get("stop_token_ids") or ()), *self._stop_ids}):
            settings["stop_token_ids"] = stop_ids
        output = await self._server.generate(
            request_id=request.session,
            prompt_ids=request.prompt_ids,
            sampling_params=settings | {self._seed_field: request.seed},
        )
        ids, aborted = output.token_ids, output.stop_reason in ("aborted", "abort")
        # verl reports a reply that hit a limit as completed, so only its last token tells.
        ended = end_text(self._tokenizer, ids) or (ids and ids[-1] in stop_ids)
        if aborted and (ended or not ids):  # nothing to go on from
            return Sample([], [], "abort")
        version = trajectory.note(output)
        trajectory.routing.add(request, ids, getattr(output, "routed_experts", None))
        return Sample(ids, output.log_probs, "abort" if aborted else "stop" if ended else "length", version)


def _turns(trial: Trial) -> int:
    """As verl counts them: each reply, and each run of messages before one."""
    roles = (message["role"] == "assistant" for message in trial.messages)
    return sum(len(list(run)) if replies else 1 for replies, run in groupby(roles))
