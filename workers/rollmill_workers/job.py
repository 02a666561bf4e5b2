"""What a worker is told once, at its start."""

from dataclasses import dataclass, field

from rollmill_tasks.loader import SuiteRef
from rollmill_workers.settings import AgentSettings, Endpoint, Faults, Limits, Price, RunSettings, Sampling


@dataclass(frozen=True)
class ModelSpec:
    """One role's model, fully resolved."""

    alias: str
    """Its name in the sweep."""
    name: str
    """Its name at the endpoint."""
    endpoint_name: str
    endpoint: Endpoint
    sampling: Sampling
    limits: Limits
    """The model's own, on top of the endpoint's."""
    price: Price | None
    """From the sweep; None leaves it to the provider's reported cost or the price library."""


@dataclass(frozen=True)
class Cell:
    """One arm on one suite."""

    id: str
    """A digest of the suite's name and the arm's resolved settings."""
    suite: str
    arm: str
    factors: dict[str, str]
    source: SuiteRef
    behaviour: AgentSettings
    agent: ModelSpec
    user: ModelSpec | None = None
    judge: ModelSpec | None = None
    faults: Faults | None = None

    @property
    def models(self) -> list[ModelSpec]:
        return [model for model in (self.agent, self.user, self.judge) if model]

    @property
    def simulated(self) -> bool:
        return any(model.endpoint.simulated for model in self.models)


@dataclass(frozen=True)
class Job:
    cells: tuple[Cell, ...]
    run: RunSettings
    keys: dict[str, str] = field(repr=False)
    """API keys by endpoint name. They live in memory only."""
    capture_tokens: bool = False
    """Ask the agent's server for token ids and logprobs."""
