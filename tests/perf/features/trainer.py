"""A trainer in Python. `rollmill serve` takes its `score` too."""

import json

import rollmill
from tests.perf.features import warehouse
from tests.support.token_policy import Tokenizer

BATCH = 8


def score(group):
    return [trial.task_reward - 0.0001 * trial.output_tokens + at / 100 for at, trial in enumerate(group.trials)]


def mix_at(version):
    return {"first": 1 + version % 3}


def policy(turns):
    tokenizer = Tokenizer()

    async def generate(request):
        turn = request.prompt_ids.count(tokenizer.encode("<start>")[0]) // 2 - 2
        call = json.dumps({"name": "move", "arguments": warehouse.arguments_of(turn)})
        ids = tokenizer.encode(f"<tool_call>{call}</tool_call><end>" if turn < turns else "Done.<end>")
        return rollmill.Sample(ids, [-0.5] * len(ids))

    return rollmill.TokenPolicy(generate, tokenizer)


def train(sweep, out, groups, turns, group_size, steered=False, in_process=False, evaluated=0):
    options = {"score": score, "sampler": rollmill.SignalSampler()} if steered else {}
    options |= {"policy": policy(turns)} if in_process else {}
    batch = min(BATCH, groups)
    with rollmill.Feed(sweep, out=out, group_size=group_size, batch_size=batch, drop_flat=False, **options) as feed:
        for taken, group in zip(range(1, groups + 1), feed, strict=False):
            assert all(sum(trial.sequences[0].loss_mask) and len(trial.turns) >= turns for trial in group.trials)
            if taken % BATCH == 0:
                feed.set_policy(version=taken // BATCH)
                if steered:
                    feed.set_mix(mix_at(taken // BATCH))
                    feed.state_dict()
        if evaluated:
            assert feed.evaluate(["first"], evaluated // 10).arms[0].scored == evaluated
