"""rollmill as SkyRL's generator. SkyRL's inputs and outputs are plain dicts, so nothing here imports it."""

import os
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from rollmill.feed.api import Feed
from rollmill.feed.groups import Trial
from rollmill.feed.token_policy import Sample, TokenPolicy, TokenRequest
from rollmill.feed.trainers.common import ForkRule, as_groups, check_rule, only_split, splits, task_id_in
from rollmill.sweep.load import SweepSource

_CUT_OFF = ("output_limit", "context_overflow", "max_steps")


class Generator:
    """Has the method of `GeneratorInterface`. Each row of the dataset needs a `task_id`.

    Args:
        engine: SkyRL's inference engine client.
        model: The name to ask it for, which it needs when a LoRA adapter is trained.
        step_wise: Give a row for each sequence, as `generator.step_wise_trajectories` expects.
        on_fork: Otherwise, which sequence to train on when a trial has several. Default: raise.
        parse, template_options, max_response_tokens: As for `TokenPolicy`.
        options: For `Feed`.
    """

    def __init__(
        self,
        sweep: SweepSource,
        engine: Any,
        tokenizer: Any,
        *,
        out: str | os.PathLike[str],
        model: str | None = None,
        step_wise: bool = False,
        on_fork: ForkRule | None = None,
        parse: Any = None,
        template_options: dict[str, Any] | None = None,
        max_response_tokens: int | None = None,
        **options: Any,
    ) -> None:
        self._engine, self._step_wise, self._on_fork = engine, step_wise, check_rule(on_fork)
        self._model = model
        policy = TokenPolicy(
            self._sample,
            tokenizer,
            parse=parse,
            max_response_tokens=max_response_tokens,
            template_options=template_options or {},
        )
        self.feed = Feed(sweep, out=out, policy=policy, **options)
        self.feed.__enter__()

    def close(self) -> None:
        self.feed.__exit__()

    async def generate(self, input_batch: Mapping[str, Any]) -> dict[str, Any]:
        if metadata := input_batch.get("batch_metadata"):
            await self.feed.set_policy(metadata.global_step)
        task_ids = [task_id_in(extras) for extras in input_batch.get("env_extras") or [{}]]
        groups = await self.feed.rollout(*as_groups(task_ids), context=input_batch.get("sampling_params") or {})
        trials = [trial for group in groups for trial in group.trials]
        by_trial = [splits(trial) if self._step_wise else [only_split(trial, self._on_fork)] for trial in trials]
        rows = [(index, row, row is own[-1]) for index, own in enumerate(by_trial) for row in own]
        trajectories = input_batch.get("trajectory_ids")
        return {
            "prompt_token_ids": [row.prompt_ids for _, row, _ in rows],
            "response_ids": [row.response_ids for _, row, _ in rows],
            "rewards": [trials[index].reward if last else 0.0 for index, _, last in rows],
            "loss_masks": [row.mask for _, row, _ in rows],
            "stop_reasons": ["length" if trials[index].stop_reason in _CUT_OFF else "stop" for index, _, _ in rows],
            "rollout_logprobs": [row.logprobs for _, row, _ in rows],
            "rollout_metrics": _metrics(trials),
            "trajectory_ids": trajectories and [trajectories[index] for index, _, _ in rows],
            "is_last_step": [last for _, _, last in rows] if self._step_wise else None,
            **dict.fromkeys(
                (
                    "trajectory_generation_times",
                    "rollout_expert_indices",
                    "env_metrics",
                    "pixel_values",
                    "image_grid_thw",
                )
            ),
        }

    async def _sample(self, request: TokenRequest) -> Sample:
        settings = {**request.context, "seed": request.seed, "logprobs": 1}
        settings["max_tokens"] = min(request.max_tokens, settings.get("max_tokens") or request.max_tokens)
        output = await self._engine.generate(
            {"prompt_token_ids": [request.prompt_ids], "sampling_params": settings, "session_ids": [request.session]},
            model=self._model,
        )
        finish = output["stop_reasons"][0]
        logprobs = (output.get("response_logprobs") or [None])[0]
        return Sample(output["response_ids"][0], logprobs, finish if finish in ("length", "abort") else "stop")


def _metrics(trials: list[Trial]) -> dict[str, float]:
    return {
        "rollmill/pass_rate": fmean(trial.passed for trial in trials),
        "rollmill/turns": fmean(len(trial.turns) for trial in trials),
        "rollmill/fork_rate": fmean(len(trial.sequences) > 1 for trial in trials),
    }
