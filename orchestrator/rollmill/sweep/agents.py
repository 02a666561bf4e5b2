"""Resolves an arm's agent function, and which of the sweep's options and further models it takes."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from rollmill.sweep.arms import Choice
from rollmill.sweep.code import code_digest, source_of
from rollmill.sweep.spec import AgentEntry, Sweep
from rollmill_envs.errors import InputError
from rollmill_envs.references import escape
from rollmill_envs.signatures import name_of
from rollmill_tasks import user_code
from rollmill_tasks.origin import KeyPath, suggest
from rollmill_workers.agents.loading import (
    BUILT_IN,
    OURS,
    PROGRAM,
    agent_function,
    agent_options,
    locate_agent,
    with_options,
)
from rollmill_workers.agents.mounts import SCRIPTS
from rollmill_workers.job import AgentRef

PROGRAM_SETTINGS = ("env", "timeout", "mounts")
_SETTINGS = (".yaml", ".yml", ".toml", ".md")
"""Other files that a command names may be ones that it writes."""


@dataclass(frozen=True)
class Strategy:
    ref: AgentRef
    options: frozenset[str]
    sources: tuple[str, ...]
    identity: dict[str, str]
    defaults: dict[str, Any]

    @property
    def built_in(self) -> bool:
        return isinstance(self.ref.use, str) and self.ref.use in OURS

    def takes(self, choice: Choice) -> bool:
        """An axis multiplies only the agents that have a use for it."""
        if choice.section != "agent":
            return True
        setting, *name = choice.path
        if setting in PROGRAM_SETTINGS:
            return self.ref.use == PROGRAM
        return not (
            (setting == "options" and name and name[0] not in self.options) or (setting == "models" and self.built_in)
        )


class AgentLoader:
    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._loaded: dict[object, Strategy] = {}
        self._offered: set[str] = set()
        self._offered_models = False
        self._offered_to_programs: set[str] = set()

    def load(self, entry: AgentEntry, choices: Iterable[Choice]) -> Strategy:
        self._offered.update(entry.options)
        self._offered_models |= bool(entry.models)
        self._offered_to_programs.update(name for name in PROGRAM_SETTINGS if getattr(entry, name))
        if entry.command:
            return self._load_program(entry, choices)
        key = entry.strategy if isinstance(entry.strategy, str) else id(entry.strategy)
        if key not in self._loaded:
            with self._sweep.origin.blame(_place(choices, "agent.strategy")):
                ref = locate_agent(entry.strategy, self._sweep.directory)
                sources = self._sources(ref)
                identity = {"agent": code_digest(sources)} if sources else {}
                options = agent_options(ref)
                defaults = {name: one.default for name, one in options.items() if one.default is not one.empty}
                self._loaded[key] = Strategy(ref, frozenset(options), sources, identity, defaults)
        return self._loaded[key]

    def _load_program(self, entry: AgentEntry, choices: Iterable[Choice]) -> Strategy:
        assert entry.command
        if entry.strategy != AgentEntry().strategy:
            problem = "and agent.strategy both say what the agent is. To compare them, give each an item of `arms`."
            raise self._sweep.origin.error(_place(choices, "agent.command"), problem)
        for path in entry.mounts:
            if not (place := mounted(path, self._sweep.directory)).exists():
                raise self._sweep.origin.error(_place(choices, "agent.mounts"), f"there is no {place}.")
        if entry.command not in self._loaded:
            with self._sweep.origin.blame(_place(choices, "agent.command")):
                sources = _program_files(entry.command, self._sweep.directory)
            identity = {"agent": code_digest(sources)} if sources else {}
            self._loaded[entry.command] = Strategy(AgentRef(PROGRAM), frozenset(), sources, identity, {})
        return self._loaded[entry.command]

    def refuse_unused(self) -> None:
        """Call this once every arm's agent is loaded."""
        known, origin = frozenset().union(*(one.options for one in self._loaded.values())), self._sweep.origin
        for name in sorted(self._offered - known):
            hint = suggest(name, known) if known else " An agent function's further parameters are its options."
            axis = f"agent.options.{name}"
            if axis in self._sweep.matrix:
                hint += f" To run without this axis, add --set matrix.{axis}=null."
            elif not known:
                hint += " To run without options, add --set agent.options={}."
            raise origin.error(("agent", "options", name), f"no agent in the sweep has this option.{hint}")
        if all(one.ref.use != PROGRAM for one in self._loaded.values()):
            for name in sorted(self._offered_to_programs):
                raise origin.error(("agent", name), "would change nothing: it is for an `agent.command`.")
        if self._offered_models and all(one.built_in for one in self._loaded.values()):
            message = "would change nothing: the built-in agents call only their model."
            raise origin.error(("agent", "models"), f"{message} To run without them, add --set agent.models={{}}.")

    def configure(
        self, strategy: Strategy, entry: AgentEntry, choices: Iterable[Choice]
    ) -> tuple[AgentRef, dict[str, Any]]:
        """The agent with its options, and what of that is part of the arm's meaning."""
        if entry.command:
            meaning = {"command": list(entry.command), "env": entry.env, "timeout": entry.timeout}
            meaning["mounts"] = list(entry.mounts)
            given = meaning | {"command": escape(meaning["command"]), "folder": escape(str(self._sweep.directory))}
            return AgentRef(PROGRAM, options=given), {name: value for name, value in meaning.items() if value}
        options = {name: value for name, value in entry.options.items() if name in strategy.options}
        with self._sweep.origin.blame(_place(choices, "agent.options")):
            ref, changed = with_options(strategy.ref, options, self._sweep.directory)
        if isinstance(ref.use, partial):
            changed = ref.use.keywords | changed
        return ref, {"strategy": self._name(ref)} | {f"options.{name}": value for name, value in changed.items()}

    def _name(self, ref: AgentRef) -> str:
        if not isinstance(ref.use, str):
            return name_of(ref.use)
        place = f"./{os.path.relpath(ref.use, self._sweep.directory)}" if os.path.isabs(ref.use) else ref.use
        return place if ref.function == "agent" else f"{place}:{ref.function}"

    def _sources(self, ref: AgentRef) -> tuple[str, ...]:
        files = [source_of(agent_function(ref))]
        if isinstance(ref.use, str) and ref.use not in BUILT_IN:
            files.append(getattr(user_code.import_located(ref.use, ref.root), "__file__", None))
        return tuple(filter(None, files))


def mounted(path: str, directory: Path) -> Path:
    """Where an entry of `agent.mounts` lies."""
    return directory / path.replace("{dir}", ".")


def _program_files(command: Iterable[str], folder: Path) -> tuple[str, ...]:
    """Those of the sweep's folder that a command names."""
    files = []
    for word in command:
        if word.startswith("{dir}/") and "{" not in word[1:]:
            place = folder / word.removeprefix("{dir}/")
            if not place.exists() and place.suffix in SCRIPTS:
                raise InputError(f"there is no file {place}.")
            if place.is_file() and (place.suffix in SCRIPTS + _SETTINGS or _has_interpreter(place)):
                files.append(os.path.normpath(place))
        elif Path(word[:255]).suffix in SCRIPTS and not os.path.isabs(word) and os.path.isfile(folder / word):
            raise InputError(f'the program starts in an empty folder, so write "{{dir}}/{word.removeprefix("./")}".')
    return tuple(files)


def _has_interpreter(file: Path) -> bool:
    with file.open("rb") as opened:
        return opened.read(2) == b"#!"


def _place(choices: Iterable[Choice], key: str) -> KeyPath:
    return next((choice.place for choice in choices if choice.key.startswith(key)), tuple(key.split(".")))
