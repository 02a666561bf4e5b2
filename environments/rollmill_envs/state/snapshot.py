"""A suite's base state, and each trial's copy-on-write snapshot of it."""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from functools import cached_property
from random import Random
from typing import Any

from rollmill_envs.grade import Change
from rollmill_envs.state.diff import Edit, edit_changes, split_rows
from rollmill_envs.state.overlay import Overlay, Table
from rollmill_envs.state.values import MISSING, FrozenDict, freeze, same, view

_LARGE_TABLE = 256


class _Layered(ChainMap[Any, Any]):
    """A large table with a task's rows on top, so that tasks do not each hold a copy of its index."""

    @cached_property
    def _size(self) -> int:
        top, base = self.maps
        return len(base) + sum(key not in base for key in top)

    def __len__(self) -> int:
        return self._size

    def keys(self) -> Any:
        return list(self)


class BaseState:
    """A frozen copy of `data`. Its dicts are tables; any other top-level value is copied when a tool asks for it."""

    __slots__ = ("tables",)

    def __init__(self, data: Mapping[str, Any]) -> None:
        self.tables = {name: freeze(value) for name, value in data.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return BaseState, ({name: dict(v) if type(v) is _Layered else v for name, v in self.tables.items()},)

    def patched(self, patch: Mapping[str, Any]) -> "BaseState":
        """Merge in `patch`, dict by dict at every depth. All else is shared with this state."""
        state = BaseState({})
        state.tables = self.tables.copy()
        for name, value in patch.items():
            old: Any = self.tables.get(name)
            if type(value) is dict and _is_table(old) and len(old) > _LARGE_TABLE:
                state.tables[name] = _Layered({key: _merge(old.get(key), row) for key, row in value.items()}, old)
            else:
                state.tables[name] = _merge(old, value)
        return state

    def fork(self, seed: int = 0) -> "Snapshot":
        return Snapshot(self.tables, seed)


class Snapshot(Overlay):
    """One trial's state: a dict of tables. Tables and rows taken from it are good until the next `settle`."""

    __slots__ = ("_rng", "_seed")

    def __init__(self, base: Mapping[str, Any], seed: int) -> None:
        Overlay.__init__(self, base)
        self._seed = seed
        self._rng: Random | None = None

    @property
    def rng(self) -> Random:
        """Random numbers that are the same whenever this trial is replayed."""
        if self._rng is None:
            self._rng = Random(self._seed)
        return self._rng

    @property
    def used_rng(self) -> bool:
        return self._rng is not None

    def __getitem__(self, name: Any) -> Any:
        if name in self._open:
            return self._open[name]
        value = self._settled(name)
        if type(value) is Table:
            return value
        if _is_table(value):
            table = self._own[name] = Table(value)
            return table
        if value is MISSING:
            raise KeyError(name)
        value = self._open[name] = view(value)
        return value

    def settle(self) -> None:
        """Keep what was written and drop what was only read. Call it after each tool call."""
        if self._open:
            for name, value in self._open.items():
                settled = self._settled(name)
                if value is not settled:
                    old = settled._base if type(settled) is Table else settled
                    frozen = freeze(value, old)
                    if frozen is not settled:
                        self._own[name] = frozen
            self._open.clear()
        for name, table in list(self._own.items()):
            if type(table) is Table:
                if table._open:
                    table.settle()
                if not (table._own or table._removed or name in self._removed) and table._base is self._base.get(name):
                    del self._own[name]
        if not self._own:
            self._own.clear()

    def fork(self) -> "Snapshot":
        """An independent snapshot with the same base and the same writes so far."""
        self.settle()
        other = self._copy_edits(Snapshot(self._base, self._seed))
        for name, table in self._own.items():
            if type(table) is Table:
                other._own[name] = table._copy_edits(Table(table._base))
        return other

    def edits(self) -> Iterator[Edit]:
        """What was written: rows of tables, and other top-level values whole. This settles first."""
        self.settle()
        for name in [*self._own, *sorted(self._removed.difference(self._own), key=str)]:
            before, after = self._base.get(name, MISSING), self._own.get(name, MISSING)
            if type(after) is Table and after._base is before:
                for key, old, new in after.edits():
                    yield name, key, old, new
                continue
            after = dict(after.shared_items()) if type(after) is Table else after
            before = dict(before) if type(before) is _Layered else before
            if isinstance(before, dict) or isinstance(after, dict):
                yield from split_rows(name, before, after)
            else:
                yield name, MISSING, before, after

    def changed_rows(self) -> list[tuple[str, Any, Any, Any]]:
        """(table, key, before, after), for reading only. An absent side is None; a list's keys are its positions.

        A row counts even if only the order of its keys differs.
        """
        return [
            (table, "" if key is MISSING else key, None if old is MISSING else old, None if new is MISSING else new)
            for edit in self.edits()
            for table, key, old, new in (split_rows(edit[0], *edit[2:]) if edit[1] is MISSING else [edit])
            if not same(old, new) or repr(old) != repr(new)
        ]

    def changes(self) -> list[Change]:
        return [change for edit in self.edits() for change in edit_changes(*edit)]


def _is_table(value: Any) -> bool:
    return type(value) is FrozenDict or type(value) is _Layered


def _merge(old: Any, patch: Any) -> Any:
    if type(patch) is dict and _is_table(old):
        return freeze({**old, **{key: _merge(old.get(key), value) for key, value in patch.items()}})
    return freeze(patch)
