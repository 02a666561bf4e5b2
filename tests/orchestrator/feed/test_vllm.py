"""A feed on a real vLLM server, behind a proxy that notes what the server itself said.

Serve ibm-granite/granite-4.0-350m with `--enable-auto-tool-choice --tool-call-parser granite4` and with
VLLM_SERVER_DEV_MODE=1, which adds the routes that pause it.
"""

import asyncio
import json
import os

import aiohttp
import pytest
from aiohttp import web

from rollmill import Feed, Suite, Task, call
from tests.support.counter import serving
from tests.support.families import paint

URL = os.environ.get("ROLLMILL_VLLM_URL", "").removesuffix("/v1")
pytestmark = [
    pytest.mark.skipif(not URL, reason="needs a vLLM server with Granite at $ROLLMILL_VLLM_URL"),
    pytest.mark.timeout(1800),
]


class Proxy:
    def __init__(self):
        self.version, self.ledger = 0, []
        """For each sampled token: its context, its id, its logprob and the version of its request."""

    async def complete(self, request):
        body, version, context = await request.json(), self.version, []
        async with aiohttp.ClientSession() as session, session.post(URL + request.path, json=body) as answer:
            response = web.StreamResponse(status=answer.status, headers={"Content-Type": answer.content_type})
            await response.prepare(request)
            async for line in answer.content:
                if line.startswith(b"data: {") and body["messages"][0]["content"] not in ("Hello.", "Go."):
                    chunk = json.loads(line[6:])
                    context = chunk.get("prompt_token_ids") or context
                    for choice in chunk["choices"]:
                        entries = (choice.get("logprobs") or {}).get("content") or ()
                        for token, entry in zip(choice.get("token_ids") or (), entries, strict=True):
                            self.ledger.append((context, token, entry["logprob"], version))
                            context = [*context, token]
                await response.write(line)
        return response


@pytest.fixture
def proxy():
    with serving(Proxy(), "/tokenize", "/detokenize") as served:
        yield served


async def update_every(tokens, feed, proxy):
    async with aiohttp.ClientSession() as session:
        while True:
            due = len(proxy.ledger) + tokens
            while len(proxy.ledger) < due:
                await asyncio.sleep(0.01)
            async with feed.paused():
                try:
                    await session.post(f"{URL}/pause?mode=abort&clear_cache=false", raise_for_status=True)
                    proxy.version += 1
                    await feed.set_policy(proxy.version)
                finally:
                    await session.post(f"{URL}/resume")


@pytest.mark.parametrize("between_updates", [10**6, 24])
async def test_delivered_tokens_are_the_servers_own_in_one_sequence(tmp_path, proxy, between_updates):
    task = Task("wall", "Paint the wall red, with 2 coats.", solution=[call("paint", colour="red", coats=2)])
    suite = Suite("real", state={"walls": {}}, tools=[paint], tasks=[task])
    sweep = {
        "suites": [{"use": suite}],
        "endpoints": {"local": {"base_url": proxy.url, "server": "vllm"}},
        "agent": {"model": "granite", "max_tokens": 80, "max_steps": 3, "temperature": 0.7},
        "run": {"workers": 0},
    }
    async with Feed(sweep, out=tmp_path) as feed:
        updates = asyncio.create_task(update_every(between_updates, feed, proxy))
        (group,) = await feed.rollout(["wall"], 6)
        updates.cancel()
        await asyncio.wait([updates])
    delivered = []
    for trial in group.trials:
        (sequence,) = trial.sequences
        versions = (version for turn in trial.turns for version, count in turn.versions for _ in range(count))
        sampled = [at for at, mask in enumerate(sequence.loss_mask) if mask]
        ids, logprobs = sequence.token_ids, sequence.logprobs
        delivered += [(ids[:at], ids[at], logprobs[at], version) for at, version in zip(sampled, versions, strict=True)]
    assert sorted(delivered) == sorted(proxy.ledger)
    assert any(trial.passed and len(trial.turns) > 1 for trial in group.trials) and not feed.stats.retried_trials
    spans = [len(turn.versions) for trial in group.trials for turn in trial.turns]
    assert (max(spans) > 1) == (proxy.version > 0)
    print(f"{len(delivered)} tokens, {proxy.version} updates, spans {spans}, {[t.reward for t in group.trials]}")
