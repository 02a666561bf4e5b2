"""rollmill as SkyRL's generator, following the settings that SkyRL's own generator reads."""

import asyncio
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from rollmill.feed.api import Feed
from rollmill.feed.groups import Trial
from rollmill.feed.token_policy import Sample, TokenPolicy, TokenRequest
from rollmill.feed.trainers.common import (
    ForkRule,
    Routing,
    Split,
    as_groups,
    check_rule,
    only_split,
    refuse_changes,
    setting,
    splits,
    task_id_in,
    with_step_limit,
)
from rollmill.sweep.load import SweepSource
from rollmill_envs.errors import InputError

_STOP_STRINGS = "a turn must end with the model's own end token"
_FIXED = {
    "batched": (False, "an episode has several turns"),
    "use_conversation_multi_turn": (True, "tool results are messages of their own"),
    "chat_template.name_or_path": (None, "sampled ids are never rendered again (set the tokenizer's template instead)"),
    "vision_language_generator": (False, "prompts are token ids alone"),
    "sampling_params.stop": (None, _STOP_STRINGS),
    "eval_sampling_params.stop": (None, _STOP_STRINGS),
}
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "logprobs")


@dataclass
class _Batch:
    sampling_params: Mapping[str, Any]
    cache_salt: str | None
    sessions: set[str] = field(default_factory=set)
    routing: Routing = field(default_factory=Routing)


class Generator:
    """Has the method of `GeneratorInterface`. Each row of the dataset needs a `task_id`.

    Args:
        engine: SkyRL's inference engine client.
        generator_cfg: SkyRL's `cfg.generator`. It is required.
        model: The name to ask the engine for, which it needs when a LoRA adapter is trained.
        on_fork: Outside step-wise mode, which sequence to train on when a trial has several. Default: raise.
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
        generator_cfg: Any = None,
        model: str | None = None,
        on_fork: ForkRule | None = None,
        parse: Any = None,
        template_options: dict[str, Any] | None = None,
        max_response_tokens: int | None = None,
        **options: Any,
    ) -> None:
        if generator_cfg is None:
            raise InputError("pass generator_cfg=cfg.generator, or none of SkyRL's generator settings would apply.")
        refuse_changes(generator_cfg, "generator", _FIXED)
        self._engine, self._config, self._model, self._on_fork = engine, generator_cfg, model, check_rule(on_fork)
        self._step_wise = self._setting("step_wise_trajectories", False)
        self._routes = self._setting("inference_engine.enable_return_routed_experts", False)
        if self._routes and self._step_wise:
            raise InputError("generator.step_wise_trajectories does not go with enable_return_routed_experts.")
        self._step = 0
        policy = TokenPolicy(
            self._sample,
            tokenizer,
            parse=parse,
            max_response_tokens=max_response_tokens,
            template_options={**self._setting("chat_template_kwargs", {}), **(template_options or {})},
        )
        # SkyRL leaves `max_turns` to the environment, and its default of 1 would end an episode at its first call.
        turns = self._setting("max_turns", 1)
        self.feed = Feed(sweep, out=out, policy=policy, **with_step_limit(options, turns if turns > 1 else None))
        self.feed.__enter__()

    def close(self) -> None:
        self.feed.__exit__()

    async def generate(self, input_batch: Mapping[str, Any], disable_tqdm: bool = False) -> dict[str, Any]:
        batch = _Batch(input_batch.get("sampling_params") or self._configured_sampling(), self._cache_salt())
        if batch.sampling_params.get("stop"):
            raise InputError(f"sampling_params.stop cannot be honoured, as {_STOP_STRINGS}.")
        if metadata := input_batch.get("batch_metadata"):
            self._step = max(self._step, metadata.global_step)  # In asynchronous training, batches overtake each other.
            await self.feed.set_policy(self._step)
        task_ids = [task_id_in(extras) for extras in input_batch.get("env_extras") or [{}]]
        try:
            groups = await self.feed.rollout(*as_groups(task_ids), context=batch)
        finally:
            if finish := getattr(self._engine, "finish_session", None):
                await asyncio.gather(*map(finish, batch.sessions))
        return self._output([trial for group in groups for trial in group.trials], batch, input_batch)

    def _output(self, trials: list[Trial], batch: _Batch, input_batch: Mapping[str, Any]) -> dict[str, Any]:
        by_trial = [splits(trial) if self._step_wise else [only_split(trial, self._on_fork)] for trial in trials]
        rows: list[Split] = [row for own in by_trial for row in own]
        owners = [index for index, own in enumerate(by_trial) for _ in own]
        lasts = [row is own[-1] for own in by_trial for row in own]
        stops = ["length" if _ran_out(trials[index]) else "stop" for index in owners]
        rewards = [trials[index].reward if last else 0.0 for index, last in zip(owners, lasts, strict=True)]
        responses, masks = [row.response_ids for row in rows], [row.mask for row in rows]
        metrics = _metrics(trials)
        if utils := sys.modules.get("skyrl.train.generators.utils"):  # its trainer has imported that
            metrics |= utils.get_rollout_metrics(responses, rewards, loss_masks=masks)
        if self._setting("zero_reward_on_non_stop"):
            rewards = [reward if stop == "stop" else 0.0 for reward, stop in zip(rewards, stops, strict=True)]
        if self._setting("apply_overlong_filtering"):
            masks = [mask if stop == "stop" else [0] * len(mask) for mask, stop in zip(masks, stops, strict=True)]
        trajectories = input_batch.get("trajectory_ids")
        wants_logprobs = batch.sampling_params.get("logprobs", 1) is not None
        return {
            "prompt_token_ids": [row.prompt_ids for row in rows],
            "response_ids": responses,
            "rewards": rewards,
            "loss_masks": masks,
            "stop_reasons": stops,
            "rollout_logprobs": [row.logprobs for row in rows] if wants_logprobs else None,
            "rollout_metrics": metrics,
            "rollout_expert_indices": list(map(batch.routing.of, rows)) if self._routes else None,
            "trajectory_ids": trajectories and [trajectories[index] for index in owners],
            "is_last_step": lasts if self._step_wise else None,
            "env_metrics": [trials[index].metrics if last else {} for index, last in zip(owners, lasts, strict=True)],
            **dict.fromkeys(("trajectory_generation_times", "pixel_values", "image_grid_thw")),
        }

    async def _sample(self, request: TokenRequest) -> Sample:
        batch: _Batch = request.context
        if len(request.prompt_ids) - request.sampled > self._setting("max_input_length", len(request.prompt_ids)):
            return Sample([], [], "overflow")
        settings = {**batch.sampling_params, "seed": request.seed}
        settings["logprobs"] = settings.get("logprobs") or 1
        limit = settings.get("max_tokens")
        settings["max_tokens"] = min(request.max_tokens, limit - request.sampled) if limit else request.max_tokens
        if settings["max_tokens"] < 1:
            return Sample([], [], "length")
        batch.sessions.add(request.session)
        asked = {
            "prompt_token_ids": [request.prompt_ids],
            "sampling_params": settings,
            "session_ids": [request.session],
        }
        output = await self._engine.generate({**asked, "cache_salt": batch.cache_salt}, model=self._model)
        ids, finish = output["response_ids"][0], output["stop_reasons"][0]
        batch.routing.add(request, ids, (output.get("rollout_expert_indices") or [None])[0])
        logprobs = (output.get("response_logprobs") or [None])[0]
        return Sample(ids, logprobs, finish if finish in ("length", "abort") else "stop")

    def _setting(self, name: str, default: Any = None) -> Any:
        return setting(self._config, name, default)

    def _configured_sampling(self) -> dict[str, Any]:
        """For a batch that has none of its own."""
        if (configured := self._setting("sampling_params")) is None:
            return {}
        own = {name: setting(configured, name) for name in _SAMPLING}
        own = {name: value for name, value in own.items() if value is not None or name == "logprobs"}
        return {
            **setting(configured, "additional_kwargs", {}),
            **own,
            "max_tokens": setting(configured, "max_generate_length"),
        }

    def _cache_salt(self) -> str | None:
        """Keeps the engine from reusing a prefix that other weights computed."""
        version = getattr(self._engine, "weight_version", None)
        if version is None or not self._setting("use_cache_salt", True):
            return None
        return str(version) if self._model is None else f"{self._model}@{version}"


def _ran_out(trial: Trial) -> bool:
    return trial.stop_reason == "context_overflow" or any(turn.finish == "length" for turn in trial.turns[-1:])


def _metrics(trials: list[Trial]) -> dict[str, float]:
    """SkyRL adds up the metrics of several batches, unless they have `avg` in their names."""
    return {
        "rollmill/avg_pass_rate": fmean(trial.passed for trial in trials),
        "rollmill/avg_turns": fmean(len(trial.turns) for trial in trials),
        "rollmill/avg_fork_rate": fmean(len(trial.sequences) > 1 for trial in trials),
    }
