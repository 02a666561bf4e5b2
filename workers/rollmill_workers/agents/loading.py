"""From a sweep's `agent.strategy` and `agent.options` to a function of the trial."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from copy import deepcopy
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from rollmill_envs.blocking.scope import Scope
from rollmill_envs.errors import InputError
from rollmill_envs.hints import did_you_mean
from rollmill_envs.signatures import innermost, name_of, named_parameters
from rollmill_tasks import user_code
from rollmill_tasks.options import anchored, validated, with_references
from rollmill_workers.job import AgentRef

BUILT_IN = {
    "tool-calling": ("rollmill_workers.agents.tool_calling", "agent"),
    "act": ("rollmill_workers.agents.text_actions", "act"),
    "react": ("rollmill_workers.agents.text_actions", "react"),
}
PROGRAM = "agent.command"
OURS = BUILT_IN | {PROGRAM: ("rollmill_workers.agents.program", "agent")}
AgentFunction = Callable[..., Awaitable[str | None]]


def locate_agent(strategy: str | AgentFunction, base_dir: Path) -> AgentRef:
    """`strategy` is a built-in name, a function, or a file or module, with `:NAME` if its function is not `agent`."""
    if not isinstance(strategy, str) or strategy in BUILT_IN:
        return AgentRef(strategy)
    place, function = user_code.split_name(strategy, "agent")
    use, root = user_code.locate(place, base_dir)
    return AgentRef(use, function, root)


def agent_options(ref: AgentRef) -> dict[str, inspect.Parameter]:
    return named_parameters(agent_function(ref), skip=1)


def with_options(ref: AgentRef, options: Mapping[str, Any], base_dir: Path) -> tuple[AgentRef, dict[str, Any]]:
    """Also give the options that differ from their defaults, with paths as they were written."""
    parameters = agent_options(ref)
    values = validated(f"The agent {_label(ref)}", parameters, options, "under `agent.options`")
    changed = {
        name: value for name, value in with_references(values, options).items() if value != parameters[name].default
    }
    return replace(ref, options=anchored(values, options, base_dir)), changed


def load_agent(ref: AgentRef) -> Callable[[Any], Awaitable[str | None]]:
    function = agent_function(ref)
    options = validated(f"The agent {_label(ref)}", agent_options(ref), ref.options, "under `agent.options`")
    module = user_code.import_located(ref.use, ref.root) if isinstance(ref.use, str) and ref.use not in OURS else None
    scope = user_code.scope_of(module) if module else Scope()

    def agent(trial: Any) -> Awaitable[str | None]:
        scope.apply()
        # Copied, so that no trial sees what another did to a list.
        return function(trial, **deepcopy(options)) if options else function(trial)

    return agent


def agent_function(ref: AgentRef) -> AgentFunction:
    function: Any = ref.use
    if isinstance(ref.use, str) and ref.use in OURS:
        module_name, name = OURS[ref.use]
        function = getattr(import_module(module_name), name)
    elif isinstance(ref.use, str):
        if (module := user_code.import_located(ref.use, ref.root)) is None:
            raise InputError(
                f"There is no agent or module named {ref.use!r}.{did_you_mean(ref.use, BUILT_IN)} "
                f"Use one of {', '.join(BUILT_IN)}, a file such as ./agent.py, or an importable module."
            )
        if not callable(function := getattr(module, ref.function, None)):
            raise InputError(f"{ref.use} must define `async def {ref.function}(trial)`.")
    inner = innermost(function)
    if not any(map(inspect.iscoroutinefunction, (function, inner, type(inner).__call__))):
        raise InputError(f"The agent {_label(ref)} must be an `async def`, and await the trial's calls.")
    if not inspect.signature(function).parameters:
        raise InputError(f"The agent {_label(ref)} must take the trial first: async def {name_of(function)}(trial).")
    loaded: AgentFunction = function
    return loaded


def _label(ref: AgentRef) -> str:
    return ref.use if isinstance(ref.use, str) else name_of(ref.use)
