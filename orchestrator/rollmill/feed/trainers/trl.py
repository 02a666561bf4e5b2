"""rollmill as the `rollout_func` of TRL's `GRPOTrainer`."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

from rollmill.feed.token_policy import Sample, TokenPolicy, TokenRequest
from rollmill.feed.trainers.common import ForkRule, as_groups, check_rule, feed_for_process, only_split
from rollmill.reducer.report import Report
from rollmill.sweep.load import SweepSource


class Rollouts:
    """A `rollout_func` whose prompts are task ids. Use it in a `with` block.

    Args:
        tokenizer: With one, the trainer's own model is sampled in this process. Without, the sweep's agent is
            called at its endpoint, whose weights it is your job to keep up to date.
        parse, template_options: As for `TokenPolicy`.
        on_fork: Which sequence to train on when a trial has several. Default: raise.
        options: For `Feed`.
    """

    def __init__(
        self,
        sweep: SweepSource,
        *,
        out: str | os.PathLike[str],
        tokenizer: Any = None,
        parse: Any = None,
        template_options: dict[str, Any] | None = None,
        max_response_tokens: int | None = None,
        on_fork: ForkRule | None = None,
        **options: Any,
    ) -> None:
        self._on_fork = check_rule(on_fork)
        self._tokenizer = tokenizer
        if tokenizer is not None:
            options["policy"] = TokenPolicy(
                _generate,
                tokenizer,
                parse=parse,
                max_response_tokens=max_response_tokens,
                template_options=template_options or {},
            )
        rank = int(os.environ.get("RANK", 0)) if int(os.environ.get("WORLD_SIZE", 1)) > 1 else None
        self._feed = feed_for_process(sweep, out, rank, options)

    def __enter__(self) -> Self:
        self.feed = self._feed.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._feed.__exit__()

    def prompts(self) -> list[str]:
        """The `prompt` column of the trainer's dataset."""
        return list(self._feed.task_ids())

    @staticmethod
    def reward(rollmill_reward: Sequence[float], **_: Any) -> list[float]:
        """The trainer's reward function."""
        return list(rollmill_reward)

    def __call__(self, prompts: Sequence[str], trainer: Any) -> dict[str, list[Any]]:
        """One row for each prompt: the trainer has already repeated them."""
        with self._sampling(trainer) as sampler:
            groups = self.feed.rollout(*as_groups(prompts), context=sampler)
        trials = [trial for group in groups for trial in group.trials]
        rows = [only_split(trial, self._on_fork) for trial in trials]
        return {
            "prompt_ids": [row.prompt_ids for row in rows],
            "completion_ids": [row.response_ids for row in rows],
            "logprobs": [row.logprobs for row in rows],
            "env_mask": [row.mask for row in rows],
            "rollmill_reward": [trial.reward for trial in trials],
            "rollmill_trial_id": [trial.trial_id for trial in trials],
        }

    def evaluate(self, trainer: Any, suites: Any, repeats: int = 1, temperature: float | None = 0) -> Report:
        """`Feed.evaluate`, on the trainer's weights as they are now."""
        with self._sampling(trainer) as sampler:
            return self.feed.evaluate(suites, repeats, temperature, context=sampler)

    def _sampling(self, trainer: Any) -> AbstractContextManager[Any]:
        self.feed.set_policy(trainer.state.global_step)
        if self._tokenizer is None:
            return nullcontext()
        from rollmill.feed.trainers.torch_sampler import sampling

        return sampling(trainer.accelerator.unwrap_model(trainer.model), self._tokenizer)


async def _generate(request: TokenRequest) -> Sample:
    sample: Sample = await request.context.generate(request)
    return sample
