"""rollmill as one of verl's agent loops. Only `verl_loop` imports verl."""

import os
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rollmill.feed.api import Feed
from rollmill.feed.errors import FeedError
from rollmill.feed.template import end_text
from rollmill.feed.token_policy import Sample, TokenPolicy, TokenRequest
from rollmill.feed.trainers.common import ForkRule, check_rule, feed_for_process, only_split, task_id_in
from rollmill.sweep.load import SweepSource


@dataclass
class _Trajectory:
    sampling_params: Mapping[str, Any]
    versions: list[int] = field(default_factory=list)
    """Of the weights that the server says it used."""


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
        on_fork: ForkRule | None = None,
        parse: Any = None,
        template_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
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
        trajectory, started = _Trajectory(sampling_params), time.monotonic()
        (group,) = await self.feed.rollout([task_id_in(row)], 1, context=trajectory)
        (trial,) = group.trials
        split = only_split(trial, self._on_fork)
        if len(split.prompt_ids) > self._prompt_length:
            raise FeedError(
                f"task {group.task_id} has a prompt of {len(split.prompt_ids):,} tokens, and cutting it would change "
                f"what the response was sampled from. Raise data.max_prompt_length from {self._prompt_length:,}."
            )
        extra: dict[str, Any] = {"turn_scores": [], "tool_rewards": [], "rollmill_trial_id": trial.trial_id}
        extra["reward_extra_info"] = {"acc": float(trial.passed)}
        if trajectory.versions:
            extra |= {"min_global_steps": min(trajectory.versions), "max_global_steps": max(trajectory.versions)}
        return {
            "prompt_ids": split.prompt_ids,
            "response_ids": split.response_ids,
            "response_mask": split.mask,
            "response_logprobs": split.logprobs,
            "reward_score": trial.reward,
            "num_turns": sum(message["role"] != "system" for message in trial.messages),
            "metrics": {"generate_sequences": time.monotonic() - started},
            "extra_fields": extra,
        }

    async def _sample(self, request: TokenRequest) -> Sample:
        trajectory: _Trajectory = request.context
        settings = {**trajectory.sampling_params, "max_tokens": request.max_tokens, "logprobs": True}
        output = await self._server.generate(
            request_id=request.session,
            prompt_ids=request.prompt_ids,
            sampling_params=settings | {self._seed_field: request.seed},
        )
        if output.stop_reason in ("aborted", "abort"):
            return Sample([], [], "abort")
        steps = (output.extra_fields.get(name) for name in ("min_global_steps", "max_global_steps", "global_steps"))
        versions = [step for step in steps if step is not None]
        trajectory.versions += versions
        # verl reports a reply that hit a limit as completed, so only its last token tells.
        ended = end_text(self._tokenizer, output.token_ids)
        return Sample(output.token_ids, output.log_probs, "stop" if ended else "length", min(versions, default=None))
