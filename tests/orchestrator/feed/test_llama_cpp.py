"""A feed on a real llama.cpp server, behind a proxy that notes what the server itself said.

Serve it with `--jinja` and a `--chat-template-file` that has tools, which SmolLM2's own template lacks.
"""

import os

import aiohttp
import pytest
from aiohttp import web

from rollmill import Feed, Suite, Task

URL = os.environ.get("ROLLMILL_LLAMA_URL", "").removesuffix("/v1")
pytestmark = pytest.mark.skipif(not URL, reason="needs a llama.cpp server with SmolLM2-360M at $ROLLMILL_LLAMA_URL")


def get_weather(db, city: str) -> str:
    """Get the weather in a city"""
    return "Sunny 🌞🦜"


@pytest.mark.timeout(1800)
async def test_delivered_tokens_are_the_servers_own_through_a_pause_and_an_abort(tmp_path):
    sampled, aborted = [], []

    async def forward(request):
        body = await request.json()
        async with aiohttp.ClientSession() as session, session.post(URL + request.path, json=body) as response:
            answer = await response.json()
        if body.get("return_tokens") and body["n_predict"] == 60:
            if len(aborted) < 2 and len(sampled) > len(aborted):  # It has no abort but a broken connection.
                aborted.append(answer)
                async with feed.paused():
                    request.transport.abort()
                    await feed.set_policy(len(aborted))
                return web.Response()
            sampled.append((body["prompt"], answer["tokens"], answer["content"], answer["completion_probabilities"]))
        return web.json_response(answer, status=response.status)

    app = web.Application()
    app.router.add_post("/{path:.*}", forward)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    tasks = [
        Task("emoji", "Copy exactly: 🦜🦩 🦜🦩", says=["🦜"], tools=[]),
        Task("weather", "What is the weather in Paris?", says=["sunny"], system="Use the tools."),
    ]
    sweep = {
        "suites": [{"use": Suite("real", tools=[get_weather], tasks=tasks)}],
        "endpoints": {"local": {"base_url": f"http://127.0.0.1:{runner.addresses[0][1]}/v1", "server": "llama.cpp"}},
        "agent": {"model": "smollm2", "temperature": 0.05, "max_tokens": 60, "max_steps": 2},
        "run": {"workers": 0, "concurrency": 2},
    }
    try:
        async with Feed(sweep, out=tmp_path) as feed:
            groups = await feed.rollout(["emoji", "weather"], 1)
    finally:
        await runner.cleanup()

    trained = [
        (sequence.token_ids[:at], sequence.token_ids[at])
        for group in groups
        for trial in group.trials
        for sequence in trial.sequences
        for at, mask in enumerate(sequence.loss_mask)
        if mask
    ]
    expected = [(prompt + output[:at], token) for prompt, output, *_ in sampled for at, token in enumerate(output)]
    assert sorted(trained) == sorted(expected)
    assert any("🦜" in text and len(entries) < len(output) for _, output, text, entries in sampled)
    assert any(len(trial.turns) == 2 for trial in groups[1].trials)
    assert len(aborted) == 2 and not feed.stats.retried_trials
    sequences = [sequence for group in groups for trial in group.trials for sequence in trial.sequences]
    assert len(sequences) == len(groups)
    for prompt, output, _, entries in sampled:
        (own,) = (one for one in sequences if one.token_ids[: len(prompt + output)] == prompt + output)
        delivered = zip(output, own.logprobs[len(prompt) :], strict=False)
        # A character's tokens share one entry, so the entries are some of the delivered tokens, in order.
        assert all((entry["id"], entry["logprob"]) in delivered for entry in entries)
    print(f"{len(trained)} tokens")
