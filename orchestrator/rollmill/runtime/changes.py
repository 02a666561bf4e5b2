"""Which stored arm each of a sweep's arms continues, and what of its suite and agent may have changed since."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from rollmill.store.identities import Identities
from rollmill.store.manifest import CellRecord
from rollmill.sweep.plan import Selection
from rollmill_envs.errors import InputError
from rollmill_envs.protocol import changed_parts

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


def compare(old: CellRecord, known: Identities, new: CellRecord, selection: Selection) -> Change:
    change = Change(new.suite)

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
    settings = {id(cell): _canonical(cell.settings) for cell in (*stored, *planned)}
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
    for likeness in likenesses:
        _pair(stored, planned, matched, lambda cell, like=likeness: (settings[id(cell)], _canonical(like(cell))))  # type: ignore[misc]
    return matched


def match_names(
    stored: Sequence[CellRecord], planned: Sequence[CellRecord], matched: Mapping[int, CellRecord]
) -> dict[int, CellRecord]:
    """Of the cells that `matched` leaves, those that have a stored cell's place in the sweep but other settings."""
    paired = dict(matched)
    _pair(stored, planned, paired, lambda cell: _canonical(cell.factors))
    _pair(stored, planned, paired, lambda cell: cell.arm)
    return {position: cell for position, cell in paired.items() if position not in matched}


def changed_settings(old: CellRecord, new: CellRecord) -> str:
    settings = msgspec.json.decode(_canonical(new.settings))
    return "; ".join(
        f"{name} was {_brief(old.settings.get(name))} and is now {_brief(settings.get(name))}"
        for name in changed_parts(old.settings, settings)
    )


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
