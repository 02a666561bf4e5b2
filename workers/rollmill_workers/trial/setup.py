"""What the trials of one arm on one suite share."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from rollmill_envs.content import images_in
from rollmill_envs.images import Image
from rollmill_envs.protocol import BaseSuite, Prompt, T
from rollmill_workers.crash_markers import CrashMarkers
from rollmill_workers.job import Fork
from rollmill_workers.messages import Lease
from rollmill_workers.models.chat import ChatModel
from rollmill_workers.models.turn import ToolCall
from rollmill_workers.settings import AgentSettings, Api, Faults, RunSettings
from rollmill_workers.trial.events import End
from rollmill_workers.trial.journal import Journal
from rollmill_workers.trial.prompts import Toolset, toolset_of
from rollmill_workers.trial.stalls import Stalls
from rollmill_workers.trial.watch import ToolTurn


@dataclass(frozen=True, eq=False)
class Sampler:
    """A model with its sampling settings."""

    model: ChatModel
    digest: int = 0
    """Of all about it that can change a reply."""
    vary: "Callable[[Mapping[str, Any]], Sampler] | None" = None
    """Gives the same model with an agent's sampling keywords."""
    name: str = ""
    api: Api | None = None
    """None for a model in this process."""


class TrialGateway(Protocol):
    """Where a client of a provider's API reaches one trial, until that trial ends."""

    base_url: str
    api_key: str
    mcp_url: str
    model: str


class OpenGateway(TrialGateway, Protocol):
    def call_behind(self, name: str, arguments: str) -> tuple[int, ToolCall] | None:
        """The model's call that this one carries out, with its reply's position in the record."""

    @property
    def runs_the_models_commands(self) -> bool:
        """It serves a program in a sandbox, which has begun its work."""

    def explain(self, end: End) -> End:
        """How the episode ended, given what the agent was last told. Raises if that was not the agent's doing."""

    async def close(self) -> str | None:
        """Refuse the token from now on, stop the agent's program, and give its output."""


@dataclass(frozen=True, slots=True)
class Admission:
    enter: Callable[[str], asyncio.Future[None] | None]
    """Given a trial's id: what to await before its tools may run, if anything."""
    step: Callable[[str, int], asyncio.Future[None] | None]
    """Given its id and `max_steps`: what to await before any step but its first, if anything."""
    go_on: Callable[[int], asyncio.Future[None] | None]
    """Given the number of its results so far: what to await before the agent is given the next, if anything."""


@dataclass(eq=False)
class Setup:
    suite: BaseSuite
    agent: Callable[[Any], Awaitable[str | None]]
    """It takes a `Trial`."""
    samplers: Mapping[str, Sampler]
    """By role."""
    suite_name: str = ""
    arm: str = ""
    settings: AgentSettings = field(default_factory=AgentSettings)
    run: RunSettings = field(default_factory=RunSettings)
    faults: Faults | None = None
    fork: Fork | None = None
    keeps_tokens: bool = False
    journal: Journal | None = None
    markers: CrashMarkers = field(default_factory=CrashMarkers)
    admission: Admission | None = None
    open_gateway: Callable[[Any, Any], OpenGateway] | None = None
    """It takes a `Trial` and its `Episode`."""
    tool_turn: ToolTurn | None = None
    keep_image: Callable[[Image], None] | None = None
    images_in_rows: bool = False
    only_appends: bool = False
    """The agent is ours, and never reads or edits a message once it is sent. So `chat` may take them off its list."""
    stalls: Stalls = field(default_factory=Stalls)
    _prompts: WeakKeyDictionary[Prompt, tuple[tuple[str, ...], Toolset]] = field(default_factory=WeakKeyDictionary)

    def step(self, lease: Lease) -> asyncio.Future[None] | None:
        return self.admission.step(lease.trial_id, self.settings.max_steps) if self.admission else None

    def keep(self, content: T) -> T:
        """Have the run store the images of a message that goes on record."""
        if self.keep_image:
            for part in images_in(content):
                self.keep_image(part.image)
        return content

    def adapt(self, prompt: Prompt) -> tuple[tuple[str, ...], Toolset]:
        """The arm's system messages and the tools, for a suite's prompt."""
        if prompt not in self._prompts:
            system = prompt.system
            if self.settings.system is not None:
                first, *rest = system or ("",)
                system = tuple(filter(None, [self.settings.system.replace("{system}", first), *rest]))
            self._prompts[prompt] = tuple(system), toolset_of(prompt.tools)
        return self._prompts[prompt]
