"""Token counts as OpenAI's two APIs, and the servers that copy them, report them."""

import math
from typing import Any

from msgspec import Struct

from rollmill_workers.models.apis.reply import Count, Reply, first_known


class _Details(Struct, gc=False):
    cached_tokens: Count = None
    cache_write_tokens: Count = None
    reasoning_tokens: Count = None
    input_tokens_per_turn: Any = None
    """vLLM's Responses route adds this."""


class _CostDetails(Struct, gc=False):
    upstream_inference_cost: float | None = None


_NO_DETAILS = _Details()


class Counts(Struct, gc=False):
    prompt_tokens: Count = None
    completion_tokens: Count = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    input_tokens: Count = None
    output_tokens: Count = None
    input_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None
    total_tokens: Count = None
    reasoning_tokens: Count = None
    """SGLang's place for it."""
    prompt_cache_hit_tokens: Count = None
    """DeepSeek's."""
    cost: Any = None
    is_byok: bool | None = None
    cost_details: _CostDetails | None = None

    def update(self, reply: Reply[Any]) -> None:
        """Keep the latest of each count: servers repeat running totals."""
        usage = reply.usage
        read = self.prompt_tokens_details or self.input_tokens_details or _NO_DETAILS
        written = self.completion_tokens_details or self.output_tokens_details or _NO_DETAILS
        usage.input = first_known(self.prompt_tokens, self.input_tokens, usage.input)
        usage.output = first_known(self.completion_tokens, self.output_tokens, usage.output)
        usage.cached = first_known(read.cached_tokens, self.prompt_cache_hit_tokens, usage.cached)
        usage.cache_write = first_known(read.cache_write_tokens, usage.cache_write)
        usage.reasoning = first_known(written.reasoning_tokens, self.reasoning_tokens, usage.reasoning)
        if (
            self.total_tokens
            and usage.input
            and (unlisted := self.total_tokens - usage.input - (usage.output or 0)) > 0
        ):
            # Gemini leaves thinking out of the completion's count, but bills it.
            usage.output = self.total_tokens - usage.input
            usage.reasoning = usage.reasoning or unlisted
        if isinstance(self.cost, int | float) and 0 <= self.cost < math.inf:
            # With the user's own provider key, OpenRouter's `cost` is its fee alone.
            upstream = self.cost_details.upstream_inference_cost if self.is_byok and self.cost_details else None
            reply.cost_usd = self.cost + (upstream or 0.0)
