"""The parts of a sweep file that workers act on."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

Api = Literal["openai-chat", "openai-responses", "anthropic"]
Server = Literal[
    "openai", "anthropic", "azure", "bedrock", "vertex", "gemini", "openrouter", "deepseek", "mistral",
    "vllm", "sglang", "llama.cpp", "ollama",
]  # fmt: skip
Chance = Annotated[float, Field(ge=0, le=1)]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class Limits(Settings):
    """Each limit holds for the whole cluster."""

    rpm: PositiveFloat | None = None
    tpm: PositiveFloat | None = None
    input_tpm: PositiveFloat | None = None
    output_tpm: PositiveFloat | None = None
    max_in_flight: PositiveInt | None = None


class Timeouts(Settings):
    """Seconds. Waiting for quota counts against none of them."""

    connect: PositiveFloat = 30
    first_event: PositiveFloat | None = None
    idle: PositiveFloat = 120
    attempt: PositiveFloat = 1800

    @property
    def first_event_s(self) -> float:
        """Unless told otherwise, wait longer for a first event than between two: reasoning can be silent."""
        return self.first_event or (self.idle if "idle" in self.model_fields_set else 600)


class Price(Settings):
    """USD per million tokens."""

    input: NonNegativeFloat
    output: NonNegativeFloat
    cached_input: NonNegativeFloat | None = None
    cache_write: NonNegativeFloat | None = None
    cache_write_1h: NonNegativeFloat | None = None


class Endpoint(Settings):
    api: Api = "openai-chat"
    base_url: str | tuple[str, ...]
    """One URL, or one for each replica."""
    server: Server | None = None
    api_key_env: str | None = None
    api_key_command: tuple[str, ...] | None = None
    """A program and its arguments. It prints a key, and runs again when that is refused."""
    headers: dict[str, str] = {}
    """Sent with every request, in place of ours of the same name."""
    limits: Limits = Limits()
    timeouts: Timeouts = Timeouts()
    max_attempts: PositiveInt = 8
    """Tries of one call before its trial becomes an error."""
    allow_missing_finish: bool = False
    """Accept a stream that ends with [DONE] and no finish reason, as some gateways send."""

    @property
    def replicas(self) -> tuple[str, ...]:
        return (self.base_url,) if isinstance(self.base_url, str) else self.base_url

    @property
    def simulated(self) -> bool:
        """The simulated model serves under a path of its own, so that its results cannot pass for real ones."""
        return any("/rollmill-simulated/" in url for url in self.replicas)


class Sampling(Settings):
    """What a role asks of its model. An unset value is not sent."""

    temperature: NonNegativeFloat | None = None
    top_p: float | None = Field(default=None, gt=0, le=1)
    max_tokens: PositiveInt | None = None
    reasoning_effort: str | None = None
    parallel_tool_calls: bool | None = None
    send_seed: bool = True
    """Send each request's own seed, where the API takes one."""
    extra_body: dict[str, Any] = {}


class AgentSettings(Settings):
    system: str | None = None
    """Replaces the suite's first system message; `{system}` in it stands for that message."""
    max_steps: PositiveInt = 50


class Chances(Settings):
    """Each field is the chance of one of several outcomes, of which at most one comes about."""

    @model_validator(mode="after")
    def _chances_fit(self) -> Self:
        if round(sum(chance for _, chance in self), 9) > 1:
            raise ValueError("the chances add up to more than 1")
        return self


class Faults(Chances):
    """The chance that a tool call meets each fault."""

    transient: Chance = 0
    """An error before the effect."""
    timeout: Chance = 0
    """A timeout after the effect."""
    rate_limit: Chance = 0
    """A rate-limit reply, with no effect."""


class RunSettings(Settings):
    concurrency: PositiveInt = 256
    """Live trials."""
    workers: int | None = Field(default=None, ge=0)
    """Default: one for each core of the cluster. 0 runs in the calling process."""
    budget_usd: PositiveFloat | None = None
    isolation: Literal["shared", "process"] = "shared"
    parallel_tools: bool = False
    """Let synchronous tools run side by side, on threads."""
    tool_timeout: PositiveFloat = 3600
    """Seconds that one tool call may take."""
    block_timeout: PositiveFloat = 120
    """Seconds that synchronous code may block, and that a worker may go without answering."""
