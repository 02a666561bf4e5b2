"""Which stored arm each of a sweep's arms continues, and what of its suite and agent may have changed since."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any, Protocol

import msgspec

from rollmill.store.identities import Identities
from rollmill.store.manifest import CellRecord
from rollmill.sweep.planner import REVISION_ADVICE
from rollmill_envs.digest import digest
from rollmill_envs.errors import InputError
from rollmill_envs.protocol import changed_parts

_STRATEGY = "agent.strategy"
_CODE = frozenset({"code", "agent"})
_FORMAT_1_CODE = frozenset({"tools", "generator", "grader"})
"""Format 1 digested code with these, in a way that cannot be done again."""
_SHOWN_BY_FORMAT_1 = _CODE | {"options", "version", "behaviour", "grader", "state", "apps"}
"""A trial of format 1 has no record of its requests, so its replay shows a change to these parts only."""


class ChangedSweep(InputError):
    def __init__(self, location: str, change: str, *, grader: bool = False) -> None:
        regrade = " To apply a new grader to these trials, use `rollmill regrade` with a new --out." * grader
        super().__init__(
            f"{location} holds a different sweep: {change}. Undo the change, or use another run directory.{regrade}"
        )


@dataclass
class Change:
    """What differs, by its digest, between a stored cell and the one that continues it."""

    suite: str
    shared: list[str] = field(default_factory=list)
    """Parts that all of its tasks have."""
    tasks: dict[str, list[str]] = field(default_factory=dict)
    unknown_code: bool = False
    """It was stored in format 1, whose digests of code say nothing now."""
    agent_settings: bool = False
    """The agent's function or its options are others."""

    @property
    def of_agent(self) -> bool:
        return self.agent_settings or "agent" in self.shared

    def add(self, other: "Change | None") -> None:
        if other:
            self.shared = sorted({*self.shared, *other.shared})
            self.tasks |= other.tasks
            self.unknown_code |= other.unknown_code

    def parts(self, task_id: str) -> list[str]:
        return [*self.shared, *self.tasks.get(task_id, ())]

    def hidden_from_format_1(self, task_id: str) -> bool:
        return not _SHOWN_BY_FORMAT_1.issuperset(self.parts(task_id))

    def describe(self, task_id: str) -> str:
        own = [name for name in self.shared if name != "agent"]
        said = [f"the {', '.join(own)} of suite {self.suite} changed"] if own else []
        said += ["the agent's code changed"] * ("agent" in self.shared)
        if parts := self.tasks.get(task_id):
            said.append(f"the {', '.join(parts)} of task {task_id!r} in {self.suite} changed")
        return " and ".join(said)


class Tasks(Protocol):
    def has(self, task_id: str) -> bool: ...

    def identity(self, task_id: str) -> Mapping[str, str]: ...


def compare(old: CellRecord, known: Identities, new: CellRecord, selection: Tasks) -> Change:
    change = Change(new.suite)
    change.agent_settings = any(name.startswith((_STRATEGY, "agent.options.")) for name in differing_settings(old, new))

    def differing(before: Mapping[str, str], now: Mapping[str, str], added: set[str]) -> list[str]:
        parts = [] if before == now else changed_parts(before, now)
        if parts and not old.first_suite_hash:
            comparable = [name for name in parts if name not in _FORMAT_1_CODE and name not in added]
            change.unknown_code |= len(comparable) < len(parts)
            return comparable
        return parts

    change.shared = differing(old.suite_identity, new.suite_identity, {"code", "options"})
    for task_id, identity in known.items():
        if selection.has(task_id) and (parts := differing(identity, selection.identity(task_id), {"tool_schemas"})):
            change.tasks[task_id] = parts
    return change


def match_cells(stored: Sequence[CellRecord], planned: Sequence[CellRecord]) -> dict[int, CellRecord]:
    """By position in `planned`, the stored cell with the same settings that each one continues."""
    moves = _moved_agents(stored, planned)
    as_if_there = [
        msgspec.structs.replace(cell, settings=cell.settings | {_STRATEGY: place})
        if (place := moves.get(cell.settings.get(_STRATEGY)))
        else cell
        for cell in stored
    ]
    originals = dict(zip(map(id, as_if_there), stored, strict=True))
    return {position: originals[id(cell)] for position, cell in _match_settings(as_if_there, planned).items()}


def _moved_agents(stored: Sequence[CellRecord], planned: Sequence[CellRecord]) -> dict[str | None, str]:
    """From each agent's file that the sweep has lost to a new one with the same code."""

    def files(cells: Sequence[CellRecord]) -> dict[str, tuple[str | None, str]]:
        names = ((cell.settings.get(_STRATEGY, ""), cell.suite_identity.get("agent")) for cell in cells)
        return {name: (code, name.partition(".py:")[2]) for name, code in names if name.startswith("./")}

    before, now = files(stored), files(planned)
    moves: dict[str | None, str] = {}
    for new in (name for name in now if name not in before):
        if old := next((name for name in before if before[name] == now[new] and name not in {*now, *moves}), None):
            moves[old] = new
    return moves


def _match_settings(stored: Sequence[CellRecord], planned: Sequence[CellRecord]) -> dict[int, CellRecord]:
    defaults: dict[str | None, dict[str, str]] = {}
    for cell in planned:
        defaults.setdefault(cell.settings.get(_STRATEGY), {}).update(cell.option_defaults)
    cells = (*stored, *planned)
    in_effect = {id(cell): _in_effect(cell, defaults.get(cell.settings.get(_STRATEGY), {})) for cell in cells}
    as_written = {id(cell): _as_written(cell) for cell in cells}
    likenesses: list[Callable[[CellRecord], Any]] = [
        lambda cell: cell.id,
        lambda cell: cell.suite_identity,
        lambda cell: cell.factors,
        lambda cell: cell.arm,
        lambda cell: [
            cell.suite_identity.get("options"),
            {k: v for k, v in cell.factors.items() if k.startswith("suite.")},
        ],
        lambda cell: (
            {k: v for k, v in cell.suite_identity.items() if k not in _CODE | _FORMAT_1_CODE | {"options"}}
            if not any(factor.startswith("suite.") for factor in cell.factors)
            else id(cell)
        ),
    ]
    matched: dict[int, CellRecord] = {}
    # A changed default of an option that the arm leaves alone is a change of code, on which a replay decides.
    for settings, likeness in product((in_effect, as_written), likenesses):
        keys = {id(cell): (_canonical(settings[id(cell)]), _canonical(likeness(cell))) for cell in cells}
        _pair(stored, planned, matched, lambda cell: keys[id(cell)])  # noqa: B023
        if len(matched) == min(len(stored), len(planned)):
            break
    return matched


def match_names(
    stored: Sequence[CellRecord], planned: Sequence[CellRecord], matched: Mapping[int, CellRecord]
) -> dict[int, CellRecord]:
    """Of the cells that `matched` leaves, those that have a stored cell's place in the sweep but other settings."""
    paired = dict(matched)
    _pair(stored, planned, paired, lambda cell: _canonical(cell.factors))
    _pair(stored, planned, paired, lambda cell: cell.arm)
    return {position: cell for position, cell in paired.items() if position not in matched}


def differing_settings(old: CellRecord, new: CellRecord) -> list[str]:
    written = changed_parts(_as_written(old), _as_written(new))
    in_effect = changed_parts(_in_effect(old, new.option_defaults), _in_effect(new, new.option_defaults))
    return in_effect if written else []


def changed_settings(old: CellRecord, new: CellRecord) -> str:
    def shown(cell: CellRecord, name: str, default: str) -> str:
        return (
            default if name not in cell.settings and name in cell.option_defaults else _brief(cell.settings.get(name))
        )

    return "; ".join(
        f"{name} was {shown(old, name, 'the default of that time')} and is now {shown(new, name, 'the default')}"
        for name in differing_settings(old, new)
    )


def swapped_model(old: CellRecord, new: CellRecord) -> str | None:
    """A model may be renamed, or move. One that did both is another, whose calls a record could not tell apart."""
    for section, (alias, urls) in new.models.items():
        old_alias, old_urls = old.models.get(section, (alias, urls))
        names = (f"{section}.model", f"{section}.revision")
        if alias != old_alias and urls != old_urls and all(old.settings.get(n) == new.settings.get(n) for n in names):
            return (
                f"in arm {old.arm!r}, {section}.model was {old_alias!r} and is now {alias!r}, at another endpoint, "
                f"and both are served as {new.settings[names[0]]!r}. {REVISION_ADVICE}"
            )
    return None


def _in_effect(cell: CellRecord, defaults_now: Mapping[str, str]) -> dict[str, str]:
    """Digests of its settings and of all the options that its agent has now."""
    return {name: cell.option_defaults.get(name, now) for name, now in defaults_now.items()} | _digests(cell)


def _as_written(cell: CellRecord) -> dict[str, str]:
    return {name: one for name, one in cell.option_defaults.items() if name in cell.written_options} | _digests(cell)


def _digests(cell: CellRecord) -> dict[str, str]:
    return {name: digest([value]) for name, value in cell.settings.items()}


def _pair(
    stored: Sequence[CellRecord],
    planned: Sequence[CellRecord],
    matched: dict[int, CellRecord],
    key: Callable[[CellRecord], Any],
) -> None:
    taken = set(map(id, matched.values()))
    free = {(cell.suite, key(cell)): cell for cell in reversed(stored) if id(cell) not in taken}
    for position, cell in enumerate(planned):
        if position not in matched and (old := free.pop((cell.suite, key(cell)), None)):
            matched[position] = old


def _canonical(value: Any) -> bytes:
    return msgspec.json.encode(value, order="deterministic")


def _brief(value: Any) -> str:
    text = "unset" if value is None else repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
