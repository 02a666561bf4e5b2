"""What a worker is told once, at its start."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from rollmill_tasks.loader import SuiteRef
from rollmill_workers.key_command import KeyCommand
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
    revision: str | None = None
    chosen: frozenset[str] = frozenset()
    """The sampling settings that the arm itself sets or omits, which an agent's keywords cannot change."""
    key_command: KeyCommand | None = None
    defaults: frozenset[str] = field(default=frozenset(), compare=False)
    """Those that only the suite or the agent's code sets, such as `top_p` or `extra_body.KEY`. They may be dropped."""


@dataclass(frozen=True)
class AgentRef:
    """All that another process needs in order to load an agent."""

    use: str | Callable[..., Any] = "tool-calling"
    """A built-in name, an absolute file, a module, or the function itself."""
    function: str = "agent"
    root: str | None = None
    """The folder that holds a module which is not installed."""
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Expected:
    """What the driver got when it loaded a suite, for a worker to compare with its own."""

    identity: dict[str, str]
    suite_hash: str


@dataclass(frozen=True)
class Fork:
    """The stored trial from which all of a cell's trials go on."""

    record: bytes = field(repr=False)
    messages: str = field(repr=False)
    step: int
    """How many of the agent's replies are kept."""
    seed: int
    """The stored trial's, which the environment and `trial.rng` need in order to replay."""
    salt: int
    """Gives requests other seeds than the stored trial's, and than those of forks at another step."""
    changed: bool
    """Settings or code are not the stored trial's."""
    other_models: frozenset[str]
    """The roles that another model now plays."""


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
    strategy: AgentRef = field(default_factory=AgentRef)
    others: dict[str, ModelSpec] = field(default_factory=dict)
    """The agent's further models, by name."""
    expected: Expected | None = None
    fork: Fork | None = None

    @property
    def roles(self) -> dict[str, ModelSpec]:
        roles = {"agent": self.agent, "user": self.user, "judge": self.judge}
        others = {f"agent.{name}": model for name, model in self.others.items()}
        return {role: model for role, model in roles.items() if model} | others

    @property
    def models(self) -> list[ModelSpec]:
        return list(self.roles.values())

    @cached_property
    def simulated(self) -> bool:
        return any(model.endpoint.simulated for model in self.models)


@dataclass(frozen=True)
class Job:
    cells: tuple[Cell, ...]
    run: RunSettings
    keys: dict[str, str] = field(repr=False)
    """API keys by endpoint name. They live in memory only."""
    journaled: bool = True
    """Trials' records are handed in as they grow."""
    capture_tokens: bool = False
    """Ask the agent's server for token ids and logprobs."""
    images_in_rows: bool = False
    """Rows hold them as `data:` URLs, since no run stores them."""
    secret_variables: tuple[str, ...] = ()
    """The names of those whose values are never stored."""

    @cached_property
    def model_groups(self) -> list[int]:
        """For each cell, a number that it shares with those that call the same models."""
        numbers: dict[object, int] = {}
        # A model can be slow, or limited, apart from its endpoint.
        models = (tuple((model.endpoint_name, model.name) for model in cell.models) for cell in self.cells)
        return [numbers.setdefault(some, len(numbers)) for some in models]

    def for_checking(self) -> Self:
        """For replays that call no model and leave nothing behind."""
        return replace(self, run=self.run.model_copy(update={"budget_usd": None}), journaled=False)
