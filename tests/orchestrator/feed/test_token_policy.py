import asyncio
import json
import re
import threading

import pytest

from rollmill import Feed, InputError, Sample, TokenPolicy
from tests.support.counter import until
from tests.support.token_policy import DONE, Forgetful, Tokenizer, sample, sweep


def generate(request):
    return sample(request.prompt_ids, request.seed, request.max_tokens)


async def test_sampled_ids_are_kept_as_they_are_and_only_new_messages_are_tokenised(tmp_path):
    requests = []

    async def on_this_loop(request):
        requests.append((request, threading.current_thread()))
        return generate(request)

    async with Feed(sweep(), out=tmp_path, policy=TokenPolicy(on_this_loop, Tokenizer())) as feed:
        await feed.set_policy(4)
        (group,) = await feed.rollout(["t2"], 8, context="mine")
        streamed = await anext(feed)
    assert {trial.reward for trial in group.trials} == {0, 1} == {trial.reward for trial in streamed.trials}
    assert {thread for _, thread in requests} == {threading.current_thread()}
    assert len({request.seed for request, _ in requests[:16]}) == 16
    assert {(request.context, request.temperature) for request, _ in requests[:16]} == {("mine", 1)}
    for trial in group.trials:
        (sequence,) = trial.sequences
        call = (
            f'<think>🦜</think><tool_call>{{ "name":"pick", "arguments":{{"n":{trial.reward:.0f}}} }}</tool_call><end>'
        )
        assert Tokenizer().decode(sequence.token_ids) == (
            f'<start>tools\n["pick"]<end>\n<start>user\nt2<end>\n<start>assistant\n{call}'
            "\n<start>tool\nok<end>\n<start>assistant\nDone<end>"
        )
        trained = [token for token, mask in zip(sequence.token_ids, sequence.loss_mask, strict=True) if mask]
        assert trained == [*Tokenizer().encode(call), DONE, 257]
        assert trial.policy_version == 4 and trial.messages[-1]["content"] == "Done"


def test_an_abort_is_retaken_and_limits_end_the_trial_with_a_score(tmp_path):
    aborts = [Sample([1], [-1], "abort")]

    def flaky(request):
        return aborts.pop() if aborts else generate(request)

    endings = {}
    for limit in (20, 90, 500):
        policy = TokenPolicy(flaky, Tokenizer(), max_response_tokens=limit)
        with Feed(sweep(), out=tmp_path / str(limit), policy=policy) as feed:
            (trial,) = feed.rollout(["t0"], 1)[0].trials
            assert not feed.stats.retried_trials
        (sequence,) = trial.sequences
        assert len(sequence.token_ids) - sequence.loss_mask.index(1) <= limit
        endings[limit] = trial.stop_reason
    assert endings == {20: "output_limit", 90: "context_overflow", 500: "finished"}


def test_a_history_that_the_environment_rewrites_starts_a_new_sequence(tmp_path):
    with Feed({"suites": [{"use": Forgetful()}]}, out=tmp_path, policy=TokenPolicy(generate, Tokenizer())) as feed:
        first, second = feed.rollout(["t0"], 1)[0].trials[0].sequences
    assert "t0" in Tokenizer().decode(first.token_ids) and "gone" in Tokenizer().decode(second.token_ids)
    assert sum(second.loss_mask) == 2


async def test_a_cancelled_rollout_is_stored_as_abandoned(tmp_path):
    go = asyncio.Event()

    async def slow(request):
        if "t1" in Tokenizer().decode(request.prompt_ids):
            await go.wait()
        return generate(request)

    async with Feed(sweep(), out=tmp_path, policy=TokenPolicy(slow, Tokenizer())) as feed:
        rollout = asyncio.create_task(feed.rollout(["t0", "t1"], 2))
        await until(lambda: feed.stats.scored_trials >= 2)
        rollout.cancel()
        await asyncio.wait([rollout])
        go.set()
        await until(lambda: not feed.stats.live_trials)
    assert (feed.stats.delivered, feed.stats.dropped) == (0, {"abandoned": 2})


def test_workers_elsewhere_cannot_call_it(tmp_path):
    with pytest.raises(InputError, match="in this process"):
        Feed(sweep(run={"workers": 2}), out=tmp_path, policy=TokenPolicy(generate, Tokenizer()))


class Thinking(Tokenizer):
    """Its template opens the reasoning."""

    def apply_chat_template(self, messages, tools, tokenize, add_generation_prompt):
        text = super().apply_chat_template(messages, tools, tokenize, add_generation_prompt)
        return text + "<think>\n" * add_generation_prompt


def pick(n):
    return f'<tool_call>{{"name": "pick", "arguments": {{"n": {n}}}}}</tool_call>'


def parse_every_call(ids):
    text = Tokenizer().decode(ids, skip_special_tokens=True)
    calls = [{"function": json.loads(body)} for body in re.findall("<tool_call>(.*?)</tool_call>", text)]
    return {"content": re.sub("<tool_call>.*?</tool_call>", "", text), "tool_calls": calls}


@pytest.mark.parametrize("parse", [None, parse_every_call])
@pytest.mark.parametrize(("tokenizer", "opener"), [(Tokenizer(), "<think>"), (Thinking(), "")])
async def test_reasoning_is_neither_speech_nor_a_call_and_keeps_its_tokens(tmp_path, parse, tokenizer, opener):
    first, second = f"{opener}Not {pick(0)}</think>Well.{pick(1)}<end>", f"{opener}It may be 42, or"

    def think(request):
        cut = "<start>tool\n" in tokenizer.decode(request.prompt_ids)
        ids = tokenizer.encode(second if cut else first)
        return Sample(ids, [-1.0] * len(ids), "length" if cut else "stop")

    async with Feed(sweep(), out=tmp_path, policy=TokenPolicy(think, tokenizer, parse=parse)) as feed:
        (group,) = await feed.rollout(["t2"], 1)
    (trial,) = group.trials
    calling, cut = (message for message in trial.messages if message["role"] == "assistant")
    assert [json.loads(call["function"]["arguments"]) for call in calling["tool_calls"]] == [{"n": 1}]
    assert (calling["content"], cut["content"], cut["reasoning"]) == ("Well.", "", "It may be 42, or")
    (sequence,) = trial.sequences
    trained = [token for token, mask in zip(sequence.token_ids, sequence.loss_mask, strict=True) if mask]
    assert trained == tokenizer.encode(first + second)
