"""Expands named arms and the matrix into the combinations to run, and finds the baseline among them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

from rollmill.sweep.shorthand import ROLES, canonical, dotted, label_of
from rollmill.sweep.spec import AgentEntry, RoleEntry, Sweep
from rollmill_tasks.origin import KeyPath, suggest

MAX_ARMS = 10_000
NAMED_ARM = "named_arm"
"""The factor that holds the name of an item of `arms`."""

ROLE_SETTINGS = frozenset(
    f"{role}.{name}" for role in ROLES for name in (AgentEntry if role == "agent" else RoleEntry).model_fields
)


@dataclass(frozen=True)
class Choice:
    """One setting that an axis or a named arm makes."""

    key: str
    value: Any
    factor: str
    label: str
    place: KeyPath

    @property
    def section(self) -> str:
        return self.key.partition(".")[0]

    @property
    def path(self) -> list[str]:
        """Its position within the section."""
        return self.key.split(".")[1:]


@dataclass(frozen=True)
class Combination:
    named_arm: str | None
    choices: tuple[Choice, ...]

    def only(self, wanted: Sequence[bool]) -> "Combination":
        return Combination(self.named_arm, tuple(c for c, keep in zip(self.choices, wanted, strict=True) if keep))

    def within(self, section: str) -> list[Choice]:
        return [choice for choice in self.choices if choice.section == section]

    @property
    def factors(self) -> dict[str, str]:
        named = {} if self.named_arm is None else {NAMED_ARM: self.named_arm}
        return named | {choice.factor: choice.label for choice in self.choices}


def arm_name(factors: Mapping[str, str], model: str) -> str:
    """Such as `big,temperature=0.7`. An arm without factors takes its model's name."""
    parts = [
        label if factor in (NAMED_ARM, "agent.model") else f"{_short(factor, factors)}={label}"
        for factor, label in factors.items()
    ]
    return ",".join(parts) or model


def _short(factor: str, factors: Mapping[str, str]) -> str:
    section, _, rest = factor.partition(".")
    return rest if section == "agent" or (section == "suite" and f"agent.{rest}" not in factors) else factor


def combinations(sweep: Sweep) -> Iterator[Combination]:
    """The named arms crossed with the matrix, with the last axis changing fastest."""
    count = max(1, len(sweep.arms)) * prod(map(len, sweep.matrix.values()))
    if count > MAX_ARMS:
        raise sweep.origin.error(("matrix",), f"makes {count:,} arms, and the limit is {MAX_ARMS:,}.")
    axes = [
        [Choice(axis, value, axis, label, ("matrix", axis)) for label, value in values.items()]
        for axis, values in sweep.matrix.items()
    ]
    if not sweep.arms:
        yield from (Combination(None, crossed) for crossed in product(*axes))
    for name, settings in sweep.arms.items():
        own = [Choice(key, value, NAMED_ARM, name, ("arms", name, key)) for key, value in settings.items()]
        for choice in own:
            if choice.key in sweep.matrix:
                raise sweep.origin.error(choice.place, "is also a matrix axis. Set it in one of the two places.")
        for crossed in product(*axes):
            yield Combination(name, (*own, *crossed))


def check_key(sweep: Sweep, choice: Choice, suite_options: frozenset[str]) -> None:
    known = ROLE_SETTINGS | {f"suite.{option}" for option in suite_options}
    if ".".join(choice.key.split(".")[:2]) in known:
        return
    if choice.section == "suite":
        hint = suggest(".".join(choice.path), suite_options)
        raise sweep.origin.error(choice.place, f"no suite in the sweep has this option.{hint}")
    message = f"is not an agent.*, user.*, judge.* or suite.* setting.{suggest(choice.key, known)}"
    raise sweep.origin.error(choice.place, message)


class Pattern:
    """A rule of `exclude`, or `baseline`: for some factors, the labels that match."""

    def __init__(self, sweep: Sweep, written: Any, place: KeyPath) -> None:
        if not isinstance(written, Mapping) or not written:
            raise sweep.origin.error(place, "should name axes and their values, as in {agent.model: small}.")
        axes = sweep.matrix | ({"arm": {name: name for name in sweep.arms}} if sweep.arms else {})
        self._labels: dict[str, set[str]] = {}
        for axis, wanted in dotted(written).items():
            if axis in axes:
                with_labels = _labels(sweep, axes[axis], wanted, (*place, axis))
                self._labels[NAMED_ARM if axis == "arm" else axis] = with_labels
            elif not _is_set_for_all_arms(sweep, axis, wanted):
                raise sweep.origin.error((*place, axis), f"is not an axis of the sweep.{suggest(axis, axes)}")

    def matches(self, factors: Mapping[str, str]) -> bool:
        return all(factors.get(factor) in labels for factor, labels in self._labels.items())

    def allows(self, factors: Mapping[str, str]) -> bool:
        """Like `matches`, but passing over axes that do not apply to this arm's suite."""
        return all(factors[factor] in labels for factor, labels in self._labels.items() if factor in factors)


def find_label(values: Mapping[str, Any], wanted: Any) -> str | None:
    """The label of the axis's value that `wanted` names, by its label or by the value itself."""
    if label_of(wanted) in values:
        return label_of(wanted)
    return next((label for label, value in values.items() if canonical(value) == canonical(wanted)), None)


def _labels(sweep: Sweep, values: Mapping[str, Any], wanted: Any, place: KeyPath) -> set[str]:
    several = isinstance(wanted, list | tuple) and find_label(values, wanted) is None
    labels = set()
    for one in wanted if several else [wanted]:
        if (label := find_label(values, one)) is None:
            raise sweep.origin.error(place, f"is not a value of this axis.{suggest(label_of(one), values)}")
        labels.add(label)
    return labels


def _is_set_for_all_arms(sweep: Sweep, key: str, value: Any) -> bool:
    if key not in ROLE_SETTINGS or any(key in settings for settings in sweep.arms.values()):
        return False
    role, name = key.split(".")
    return bool(canonical(getattr(getattr(sweep, role), name)) == canonical(value))


def baselines(sweep: Sweep, arms: Sequence[tuple[str, str, Mapping[str, str]]]) -> set[int]:
    """The position of each suite's baseline among (suite, arm, factors): the first that fits, else the first."""
    if sweep.baseline is None:
        fits = [True] * len(arms)
    elif isinstance(sweep.baseline, Mapping):
        pattern = Pattern(sweep, sweep.baseline, ("baseline",))
        fits = [pattern.allows(factors) for _, _, factors in arms]
    else:
        fits = [str(sweep.baseline) in (arm, factors.get(NAMED_ARM)) for _, arm, factors in arms]
    if not any(fits):
        hint = suggest(label_of(sweep.baseline), {arm for _, arm, _ in arms})
        raise sweep.origin.error(("baseline",), f"is not among the arms that will run.{hint}")
    chosen: dict[str, int] = {}
    for position in sorted(range(len(arms)), key=lambda position: not fits[position]):
        chosen.setdefault(arms[position][0], position)
    return set(chosen.values())
