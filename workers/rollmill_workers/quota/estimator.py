"""What a call counts against token limits and the budget: estimated before it, and settled after."""

from msgspec import Struct

from rollmill_workers.job import ModelSpec
from rollmill_workers.models.prices import dearest_rates
from rollmill_workers.models.providers import server_of
from rollmill_workers.models.turn import Turn, Usage
from rollmill_workers.models.wire.codec import encode

_BYTES_PER_TOKEN = 4
_FIRST_OUTPUT_GUESS = 256
_USEFUL_OUTPUT = 1024
"""An output limit that is worth trying, even if a few replies were far longer."""
_DECAY = 0.95
"""The weight that earlier replies keep when another comes."""
_TEMPLATE_TOKENS = 256
"""What a server may add to a prompt, beyond the slack in counting each byte as a token."""
_LONGEST_TOKEN_BYTES = 128
"""Only a run of one character comes near it, so a lower count than this allows cannot be true."""
_MOST_UNASKED_TOKENS = 200_000
"""A hidden prompt or unlimited reasoning may add to what a request allows, but not more than this."""


class Charge(Struct, gc=False):
    """One call's amount of each kind of rate limit."""

    tpm: float
    input_tpm: float
    output_tpm: float
    rpm: float = 1


class Quote(Struct, gc=False, frozen=True):
    usd: float
    """The greatest cost of a call."""
    least_usd: float
    """The same under the lowest output limit worth sending."""
    max_output: int | None = None
    """Set when the limit is lowered."""


class UsageEstimator:
    """One role's model. It learns the size of prompts and replies from the usage that the server reports."""

    def __init__(self, spec: ModelSpec, max_output: int) -> None:
        self._spec = spec
        self._rule = "anthropic" if spec.endpoint.api == "anthropic" else server_of(spec.endpoint)
        sampling = spec.sampling
        self._default_limit = not (sampling.max_tokens or sampling.reasoning_effort or sampling.extra_body)
        self._max_output = max_output
        # A reply's schema, for one, becomes part of the prompt.
        self._added_tokens = _TEMPLATE_TOKENS + (len(encode(sampling.extra_body)) if sampling.extra_body else 0)
        self._choices = max(1, n) if isinstance(n := sampling.extra_body.get("n"), int) else 1
        self._replies = self._bytes = self._input = self._cached = self._output = 0.0
        self._surcharge_usd = 0.0

    def estimate(self, size: int) -> Charge:
        if not self._bytes:
            return self._charge(size, size / _BYTES_PER_TOKEN, 0, min(self._max_output, _FIRST_OUTPUT_GUESS))
        scale = size / self._bytes
        return self._charge(size, self._input * scale, self._cached * scale, self._output / self._replies)

    def credible(self, size: int, turn: Turn) -> bool:
        """The reply has counts, and they could be those of this request and this reply."""
        prompt, output = turn.usage.input, turn.usage.output
        if prompt is None or output is None:
            return False
        written = len(turn.text) + len(turn.reasoning or "")
        for call in turn.calls:
            written += len(call.name) + len(call.arguments)
        return (
            1 + size // _LONGEST_TOKEN_BYTES < prompt <= size + _MOST_UNASKED_TOKENS
            and written <= output * _LONGEST_TOKEN_BYTES
            and output <= self._max_output + _MOST_UNASKED_TOKENS
        )

    def actual(self, size: int, usage: Usage) -> Charge | None:
        if usage.input is None or usage.output is None:
            return None
        self._replies = self._replies * _DECAY + 1
        self._bytes = self._bytes * _DECAY + size
        self._input = self._input * _DECAY + usage.input
        self._cached = self._cached * _DECAY + (usage.cached or 0)
        self._output = self._output * _DECAY + usage.output
        return self._charge(size, usage.input, usage.cached or 0, usage.output)

    def _charge(self, size: int, prompt: float, cached: float, output: float) -> Charge:
        match self._rule:
            case "anthropic":
                return Charge(prompt - cached + output, prompt - cached, output)
            case "openai":
                return Charge(max(size / _BYTES_PER_TOKEN, self._max_output), prompt, output)
            case "azure":
                return Charge(size / _BYTES_PER_TOKEN + self._max_output, prompt, output)
            case "gemini":
                return Charge(prompt, prompt, output)
        return Charge(prompt + output, prompt, output)

    def quote(self, size: int, left_usd: float, lowered: bool = True) -> Quote:
        """No token is shorter than a byte, and no reply is longer than its limit.

        When the rest of the budget cannot cover a reply of the default length, the call gets a limit that it can.
        """
        prompt_usd, token_usd = self._prices(size)
        greatest = prompt_usd + self._max_output * token_usd
        if not (lowered and self._default_limit):
            return Quote(greatest, greatest)
        usual = self._output / self._replies if self._replies else 0
        least = min(greatest, prompt_usd + min(max(_FIRST_OUTPUT_GUESS, 2 * usual), _USEFUL_OUTPUT) * token_usd)
        if least <= left_usd < greatest:
            return Quote(left_usd, least, int((left_usd - prompt_usd) / token_usd))
        return Quote(greatest, least)

    def paid(self, size: int, usd: float) -> None:
        """A bill above the reservation, as for a hidden prompt, raises every later reservation."""
        prompt_usd, token_usd = self._prices(size)
        self._surcharge_usd += max(0, usd - prompt_usd - self._max_output * token_usd)

    def _prices(self, size: int) -> tuple[float, float]:
        """The most that the prompt can cost, and the cost of each token of the reply."""
        tokens = size + self._added_tokens
        prompt_rate, reply_rate = dearest_rates(self._spec, tokens)
        return tokens * prompt_rate / 1e6 + self._surcharge_usd, self._choices * reply_rate / 1e6
