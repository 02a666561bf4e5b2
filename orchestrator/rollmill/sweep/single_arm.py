"""One arm of a sweep as a sweep of its own, in which any setting can then be overridden."""

from collections.abc import Mapping
from typing import Any

from rollmill.sweep.agents import PROGRAM_SETTINGS
from rollmill.sweep.load import load_sweep
from rollmill.sweep.planner import arms_of
from rollmill.sweep.roles import written_settings
from rollmill.sweep.shorthand import ROLES, with_value
from rollmill.sweep.spec import Sweep
from rollmill_envs.errors import InputError

_KEPT = ("seed", "endpoints", "models", "run", "simulate", "directory")


def single_arm(sweep: Sweep, suite: str, factors: Mapping[str, str], overrides: Mapping[str, Any]) -> Sweep:
    arm = next((a for a in arms_of(sweep) if (a.suite.name, a.combination.factors) == (suite, factors)), None)
    if arm is None:
        raise InputError(f"the run's sweep no longer gives the trial's arm on a suite called {suite}.")
    whole = sweep.as_data()
    entry = whole["suites"][arm.entry]
    for choice in arm.combination.within("suite"):
        entry = with_value(entry, choice.path, choice.value)
    data: dict[str, Any] = {key: whole[key] for key in _KEPT if key in whole} | {"suites": [entry]}
    for role in ROLES:
        data[role] = written_settings(sweep, role, arm.combination).model_dump(exclude_unset=True)
        # A user or a judge that the agent's model played stays that model, whichever the agent now gets.
        data[role].setdefault("model", arm.agent.model)
    options = data["agent"].get("options", {})
    data["agent"]["options"] = {name: value for name, value in options.items() if name in arm.strategy.options}
    if arm.strategy.built_in:
        data["agent"].pop("models", None)
    if not arm.agent.command:
        data["agent"] = {name: value for name, value in data["agent"].items() if name not in PROGRAM_SETTINGS}
    return load_sweep(data, overrides)
