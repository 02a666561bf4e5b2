"""What a call counts against token limits and the budget: estimated before it, and settled after."""

from msgspec import Struct

from rollmill_workers.job import ModelSpec
from rollmill_workers.models.prices import price_of
from rollmill_workers.models.providers import server_of
from rollmill_workers.models.turn import Usage

_BYTES_PER_TOKEN = 4
_FIRST_OUTPUT_GUESS = 256
_FASTEST_TOKENS_PER_S = 1000
"""Assumed, for at least a second, until a reply has been timed."""
_DECAY = 0.95
"""The weight that earlier replies keep when another comes."""
_TEMPLATE_TOKENS = 256
"""What a server may add to a prompt, beyond the slack in counting each byte as a token."""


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
    likely_usd: float = 0.0
    """The same if the reply is at most twice the longest so far."""
    usd_per_s: float = 0.0
    """How fast its cost can grow."""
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
        self._replies = self._bytes = self._input = self._cached = self._output = 0.0
        self._longest = 0
        self._tokens_per_s = 0.0
        self._surcharge_usd = 0.0

    def estimate(self, size: int) -> Charge:
        if not self._bytes:
            return self._charge(size, size / _BYTES_PER_TOKEN, 0, min(self._max_output, _FIRST_OUTPUT_GUESS))
        scale = size / self._bytes
        return self._charge(size, self._input * scale, self._cached * scale, self._output / self._replies)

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
        least = min(greatest, prompt_usd + max(_FIRST_OUTPUT_GUESS, 2 * self._longest) * token_usd)
        likely, usd_per_s = least if self._longest else greatest, self._speed * token_usd
        if not (lowered and self._default_limit):
            return Quote(greatest, greatest, likely, usd_per_s)
        if least <= left_usd < greatest:
            return Quote(left_usd, least, min(likely, left_usd), usd_per_s, int((left_usd - prompt_usd) / token_usd))
        return Quote(greatest, least, likely, usd_per_s)

    @property
    def _speed(self) -> float:
        return 2 * self._tokens_per_s or _FASTEST_TOKENS_PER_S

    def broken_usd(self, size: int, seconds: float, reserved_usd: float) -> float:
        """For a call that broke off: as much as the fastest reply so far could have written, twice over."""
        prompt_usd, token_usd = self._prices(size)
        tokens = max(self._longest or _FASTEST_TOKENS_PER_S, self._speed * seconds)
        return min(reserved_usd, prompt_usd + tokens * token_usd)

    def unreported_usd(self, size: int, seconds: float, reserved_usd: float) -> float:
        """For a whole reply that came without usage."""
        return self.broken_usd(size, seconds, reserved_usd) if self._longest else reserved_usd

    def paid(self, size: int, usage: Usage, seconds: float, usd: float) -> None:
        """A bill above the reservation, as for a hidden prompt, raises every later reservation."""
        prompt_usd, token_usd = self._prices(size)
        self._surcharge_usd += max(0, usd - prompt_usd - self._max_output * token_usd)
        if usage.output and seconds:
            self._longest = max(self._longest, usage.output)
            self._tokens_per_s = max(self._tokens_per_s, usage.output / seconds)

    def _prices(self, size: int) -> tuple[float, float]:
        """The most that the prompt can cost, and the cost of each token of the reply."""
        tokens = size + _TEMPLATE_TOKENS
        price = price_of(self._spec, tokens)
        assert price is not None, "a budget needs a price for every model"
        return tokens * max(price.input, price.cache_write or 0) / 1e6 + self._surcharge_usd, price.output / 1e6
