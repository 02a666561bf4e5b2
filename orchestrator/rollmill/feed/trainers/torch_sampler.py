"""Sampling a Hugging Face model in batches, with a seed for each request and the sampler's own logprobs."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from rollmill.feed.token_policy import Sample, TokenRequest

_MAX_BATCH = 64
_GATHER_S = 0.002
"""Trials that were answered together come back together, within about this long."""


class TorchSampler:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model = model
        ends = model.generation_config.eos_token_id
        self._end_ids = sorted({tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None})
        self._window = getattr(model.config, "max_position_embeddings", None) or 2**31
        self._waiting: list[tuple[TokenRequest, asyncio.Future[Sample]]] = []
        self._serving: asyncio.Task[None] | None = None

    async def generate(self, request: TokenRequest) -> Sample:
        if len(request.prompt_ids) >= self._window:
            return Sample([], [], "overflow")
        answer: asyncio.Future[Sample] = asyncio.get_running_loop().create_future()
        self._waiting.append((request, answer))
        if self._serving is None or self._serving.done():
            self._serving = asyncio.create_task(self._serve())
        return await answer

    async def _serve(self) -> None:
        while self._waiting:
            await asyncio.sleep(_GATHER_S)
            batch, self._waiting = self._waiting[:_MAX_BATCH], self._waiting[_MAX_BATCH:]
            work = asyncio.to_thread(self._sample, [request for request, _ in batch])
            (outcome,) = await asyncio.gather(work, return_exceptions=True)
            for row, (_, answer) in enumerate(batch):
                if not answer.done():
                    answer.set_result(outcome[row]) if isinstance(outcome, list) else answer.set_exception(outcome)

    def _sample(self, requests: list[TokenRequest]) -> list[Sample]:
        """`generate` runs the model, and is left no choice but the tokens that are drawn here."""
        device, lengths = self._model.device, [len(request.prompt_ids) for request in requests]
        ids = [[0] * (max(lengths) - len(request.prompt_ids)) + request.prompt_ids for request in requests]
        mask = [[0] * (max(lengths) - length) + [1] * length for length in lengths]
        generators = [torch.Generator(device).manual_seed(request.seed) for request in requests]
        limits = [min(request.max_tokens, self._window - len(request.prompt_ids)) for request in requests]
        tokens: list[list[int]] = [[] for _ in requests]
        logprobs: list[list[float]] = [[] for _ in requests]

        def choose(_: Any, logits: Any) -> Any:
            forced = torch.full_like(logits, -torch.inf)
            for row, request in enumerate(requests):
                token = self._end_ids[0]
                if len(tokens[row]) < limits[row] and not (tokens[row] and tokens[row][-1] in self._end_ids):
                    token, logprob = _draw(logits[row], request, generators[row])
                    tokens[row].append(token)
                    logprobs[row].append(logprob)
                forced[row, token] = 0
            return forced

        self._model.generate(
            input_ids=torch.tensor(ids, device=device),
            attention_mask=torch.tensor(mask, device=device),
            logits_processor=[choose],
            max_new_tokens=max(limits),
            eos_token_id=self._end_ids,
            pad_token_id=self._end_ids[0],
            do_sample=False,
            repetition_penalty=1.0,
            use_cache=True,
        )
        return [
            Sample(row, scores, "stop" if row[-1] in self._end_ids else "length")
            for row, scores in zip(tokens, logprobs, strict=True)
        ]


@contextmanager
def sampling(model: Any, tokenizer: Any) -> Iterator[TorchSampler]:
    """Dropout is off for as long as the block lasts."""
    was_training = model.training
    model.eval()
    try:
        yield TorchSampler(model, tokenizer)
    finally:
        model.train(was_training)


def _draw(logits: Any, request: TokenRequest, generator: Any) -> tuple[int, float]:
    if not request.temperature:
        return int(logits.argmax()), 0.0
    scores = (logits.float() / request.temperature).log_softmax(0)
    if request.top_p < 1:
        chances, order = scores.exp().sort(descending=True)
        scores = scores.index_fill(0, order[chances.cumsum(0) - chances >= request.top_p], -torch.inf).log_softmax(0)
    token = int(torch.multinomial(scores.exp(), 1, generator=generator))
    return token, float(scores[token])
