"""The sweep file's schema. A validated `Sweep` holds the text of the files that it names, and no key."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, Self, get_origin

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from rollmill.sweep.keys import check_endpoint
from rollmill.sweep.shorthand import expand_shorthand
from rollmill_envs.protocol import BaseSuite
from rollmill_tasks.origin import Origin, model_in
from rollmill_workers.settings import (
    AgentSettings,
    Endpoint,
    Faults,
    Limits,
    Price,
    RunSettings,
    Sampling,
    Settings,
)


class SuiteEntry(Settings):
    """One item of `suites`. Any other key is an option of the suite itself."""

    model_config = ConfigDict(extra="allow", arbitrary_types_allowed=True)

    use: str | BaseSuite
    name: str | None = Field(default=None, min_length=1)
    """Replaces the suite's own name in rows and tables."""
    tasks: tuple[str, ...] | None = None
    """Ids or globs."""
    limit: PositiveInt | None = None
    faults: Faults | None = None
    weight: NonNegativeFloat | None = None
    """Feeds only: its share of the stream. 0 holds it out."""

    @property
    def options(self) -> dict[str, Any]:
        return self.model_extra or {}

    @field_validator("tasks", mode="before")
    @classmethod
    def _one_or_many(cls, tasks: Any) -> Any:
        if isinstance(tasks, list | tuple) and not tasks:
            raise ValueError("is empty; remove it to take every task")
        return [tasks] if isinstance(tasks, str | int) else tasks


class ModelEntry(Settings):
    """One item of `models`."""

    endpoint: str | None = None
    name: str | None = Field(default=None, min_length=1)
    """The name at the endpoint. Default: the name in the sweep."""
    revision: str | None = None
    """Any text. It tells apart weights or servers that answer to one name."""
    price: Price | None = None
    limits: Limits = Limits()


class RoleEntry(Sampling):
    """The `user` and `judge` sections."""

    model: str | None = Field(default=None, min_length=1)
    omit: tuple[Literal["temperature", "top_p", "max_tokens", "reasoning_effort", "parallel_tool_calls"], ...] = ()
    """Settings not to send, even where the suite has a default."""


class AgentEntry(RoleEntry, AgentSettings):
    """The `agent` section."""

    strategy: str | Callable[..., Any] = "tool-calling"
    """A built-in agent's name, a file or a module that has a function `agent`, or from Python the function itself."""
    options: dict[str, Any] = Field(default_factory=dict)
    """The function's further parameters."""
    models: dict[str, RoleEntry] = Field(default_factory=dict)
    """Further models for the function to call, by the names that it uses."""

    command: tuple[str, ...] | None = Field(default=None, min_length=1)
    """A program to run for each trial, in place of a function."""
    env: dict[str, str] = Field(default_factory=dict)
    """Further variables for the program."""
    timeout: PositiveFloat | None = None
    """The program's seconds, without those that it waits for quota or a pause."""
    mounts: tuple[str, ...] = ()
    """Further files and folders that the program sees in a sandbox, read-only."""

    @field_validator("command", mode="before")
    @classmethod
    def _words(cls, command: Any) -> Any:
        if isinstance(command, list | tuple) and any(isinstance(word, dict) for word in command):
            raise ValueError('YAML needs quotes around a word that starts with a placeholder, as in "{python}"')
        if isinstance(command, list | tuple):
            return [str(word) if isinstance(word, Path) else word for word in command]
        return shlex.split(command) if isinstance(command, str) else command

    @field_validator("models", mode="before")
    @classmethod
    def _names_or_sections(cls, models: Any) -> Any:
        if not isinstance(models, dict):
            return models
        return {name: {"model": entry} if isinstance(entry, str) else entry for name, entry in models.items()}

    @field_validator("strategy", mode="before")
    @classmethod
    def _path_as_text(cls, strategy: Any) -> Any:
        return str(strategy) if isinstance(strategy, Path) else strategy


class Sweep(Settings):
    """Which arms to run on which suites. Takes the keys of a sweep file."""

    model_config = ConfigDict(hide_input_in_errors=True)

    name: str | None = Field(default=None, min_length=1, max_length=200)
    suites: tuple[SuiteEntry, ...]
    repeats: PositiveInt = 1
    seed: int = Field(default=0, ge=-(2**63), lt=2**63)
    endpoints: dict[str, Endpoint] = Field(default_factory=dict)
    models: dict[str, ModelEntry] = Field(default_factory=dict)
    agent: AgentEntry = AgentEntry()
    user: RoleEntry = RoleEntry()
    judge: RoleEntry = RoleEntry()
    arms: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Each named arm's settings, by dotted name."""
    matrix: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Each axis's values, by label."""
    exclude: tuple[dict[str, Any], ...] = ()
    baseline: Any = None
    """An arm's name, or a mapping from axes to values."""
    stop_early: bool = False
    """Stop an arm once more repeats are unlikely to change its verdict against the baseline."""
    run: RunSettings = RunSettings()
    simulate: bool = False
    """Send every call to the simulated model."""
    directory: Path = Path()
    """What relative paths start from. Default: the sweep file's folder."""

    _origin: Origin = PrivateAttr(default_factory=Origin)

    @property
    def origin(self) -> Origin:
        return self._origin

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, data: Any, info: ValidationInfo) -> Any:
        if not isinstance(data, dict):
            return data
        return _without_nulls(expand_shorthand(data, info.context or Origin()), cls)

    @model_validator(mode="after")
    def _check(self, info: ValidationInfo) -> Self:
        self._origin = info.context or self._origin
        if not self.suites:
            raise self._origin.error(("suites",), "is empty. Add one, such as `- use: tau-bench`.")
        for name, endpoint in self.endpoints.items():
            check_endpoint(endpoint, ("endpoints", name), self._origin)
        return self

    def as_data(self) -> dict[str, Any]:
        """What was set, as data from which an equal sweep can be built."""
        data = self.model_dump(exclude_unset=True, exclude={"suites"})
        suites = [{"use": one.use, **one.model_dump(exclude_unset=True, exclude={"use"})} for one in self.suites]
        return {"suites": suites, **data}


def _without_nulls(data: Any, model: type[BaseModel]) -> Any:
    """An explicit null means unset. Unknown keys stay, null or not, to be refused."""
    if isinstance(data, list | tuple):
        return [_without_nulls(item, model) for item in data]
    if not isinstance(data, dict):
        return data
    kept = {key: value for key, value in data.items() if value is not None or key not in model.model_fields}
    for key, field in model.model_fields.items():
        if key not in kept or not (inner := model_in(field.annotation)):
            continue
        if get_origin(field.annotation) is dict and isinstance(kept[key], dict):
            kept[key] = {name: _without_nulls(entry or {}, inner) for name, entry in kept[key].items()}
        else:
            kept[key] = _without_nulls(kept[key], inner)
    return kept
