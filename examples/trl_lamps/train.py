"""Train a tiny model with TRL's GRPO trainer on a multi-turn tool task, on one CPU core.

python examples/trl_lamps/train.py --seed 0
"""

import argparse
import json
import time
from pathlib import Path
from statistics import fmean

import torch
from datasets import Dataset
from tiny_model import make_model, make_tokenizer
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from rollmill.feed.trainers.trl import Rollouts

GROUP_SIZE = 16
GROUPS_IN_A_STEP = 4
STEPS_IN_A_POINT = 20


class CheckedTrainer(GRPOTrainer):
    """Compares the logprobs that TRL computes on each delivered batch with those that were sampled."""

    largest_gap, tokens_checked = 0.0, 0

    def _compute_loss(self, model, inputs):
        ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
        attended = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1)
        with torch.no_grad():
            own = self._get_per_token_logps_and_entropies(model, ids, attended, inputs["completion_ids"].size(1))[0]
        trained = (inputs["completion_mask"] * inputs["tool_mask"]).bool()
        gaps = (own - inputs["sampling_per_token_logps"])[trained].abs()
        self.largest_gap, self.tokens_checked = (
            max(self.largest_gap, float(gaps.max())),
            self.tokens_checked + len(gaps),
        )
        return super()._compute_loss(model, inputs)


class HeldOut(TrainerCallback):
    """The greedy policy's pass rate on the test tasks, at the start and every so many steps."""

    def __init__(self, rollouts, trainer):
        self._rollouts, self._trainer, self.curve = rollouts, trainer, []

    def on_step_end(self, args, state, control, **_):
        if state.global_step % STEPS_IN_A_POINT == 0:
            (arm,) = self._rollouts.evaluate(self._trainer, "lamps-test").arms
            self.curve.append(arm.pass_rate)

    on_train_begin = on_step_end


def train(seed, steps, out):
    torch.set_num_threads(1)
    tokenizer = make_tokenizer()
    sweep = {
        "suites": [{"use": Path(__file__).with_name("suite.py"), "split": split} for split in ("train", "test")],
        "agent": {"max_steps": 4, "max_tokens": 8},
        "seed": seed,
    }
    with Rollouts(sweep, out=out, tokenizer=tokenizer) as rollouts:
        settings = GRPOConfig(
            output_dir=f"{out}-trainer",
            seed=seed,
            max_steps=steps,
            num_generations=GROUP_SIZE,
            per_device_train_batch_size=GROUP_SIZE * GROUPS_IN_A_STEP,
            learning_rate=1e-3,
            lr_scheduler_type="constant",
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            report_to="none",
        )
        trainer = CheckedTrainer(
            make_model(tokenizer, seed),
            args=settings,
            processing_class=tokenizer,
            train_dataset=Dataset.from_dict({"prompt": rollouts.prompts()}),
            rollout_func=rollouts,
            reward_funcs=rollouts.reward,
        )
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(held_out := HeldOut(rollouts, trainer))
        trainer.train()
    rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    return {
        "seed": seed,
        "held_out": held_out.curve,
        "training": [round(fmean(rewards[at : at + STEPS_IN_A_POINT]), 2) for at in range(0, steps, STEPS_IN_A_POINT)],
        "largest_logprob_gap": trainer.largest_gap,
        "tokens_checked": trainer.tokens_checked,
        "cpu_seconds": round(time.process_time()),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--out", help="default: runs/lamps-SEED")
    arguments = parser.parse_args()
    print(json.dumps(train(arguments.seed, arguments.steps, arguments.out or f"runs/lamps-{arguments.seed}")))
