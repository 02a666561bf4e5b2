"""A suite's base state, and each trial's copy-on-write snapshot of it."""

from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping
from copy import copy
from functools import cached_property
from random import Random
from typing import Any

from rollmill_envs.grade import Change
from rollmill_envs.state.diff import Edit, edit_changes, split_rows
from rollmill_envs.state.equality import same_in_order
from rollmill_envs.state.overlay import Overlay, Table
from rollmill_envs.state.values import MISSING, DictLike, FrozenDict, for_reading, freeze, view
from rollmill_envs.state.yaml_support import dump_as_plain

_LARGE_TABLE = 256

dump_as_plain()


class _Layered(ChainMap[Any, Any]):
    """A large table with a task's rows on top, so that tasks do not each hold a copy of its index."""

    @cached_property
    def _size(self) -> int:
        top, base = self.maps
        return len(base) + sum(key not in base for key in top)

    @cached_property
    def writable(self) -> tuple[Any, ...]:
        top: Any
        base: Any
        top, base = self.maps
        return (*top.writable, *(key for key in base.writable if key not in top))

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
        return type(self), ({name: dict(v) if type(v) is _Layered else v for name, v in self.tables.items()},)

    def patched(self, patch: Mapping[str, Any]) -> "BaseState":
        """Merge in `patch`, dict by dict at every depth. All else is shared with this state."""
        state = BaseState({})
        state.tables = self.tables.copy()
        for name, value in patch.items():
            old: Any = self.tables.get(name)
            if type(value) is dict and _is_table(old) and len(old) > _LARGE_TABLE:
                rows = {key: _merge(old.get(key), row) for key, row in value.items()}
                state.tables[name] = _Layered(freeze(rows), old)
            else:
                state.tables[name] = freeze(_merge(old, value))
        return state

    def fork(self, seed: int = 0) -> "Snapshot":
        return Snapshot.over(self.tables, seed)


class Snapshot(Overlay):
    """One trial's state: a dict of tables. Tables and rows taken from it are good until the next `settle`."""

    __slots__ = ("_rng", "_seed")

    _rng: Random | None
    _seed: int

    @classmethod
    def over(cls, base: Mapping[str, Any], seed: int = 0) -> "Snapshot":
        self = super().over(base)
        self._seed, self._rng = seed, None
        return self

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
        if type(value) is not Table and _is_table(value):
            value = self._own[name] = Table.over(value)
        if type(value) is Table:
            value.fill()
            return value
        if value is MISSING:
            raise KeyError(name)
        value = self._open[name] = view(value)
        return value

    def tables_in_use(self) -> list[Table]:
        return [table for table in list(self._own.values()) if type(table) is Table]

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
                if table._open or table.filled:
                    table.settle()
                if not (table._own or table._removed or name in self._removed) and table._base is self._base.get(name):
                    del self._own[name]
        if not self._own:
            self._own.clear()

    def fork(self) -> "Snapshot":
        """An independent snapshot with the same base and the same writes so far."""
        self.settle()
        other = self._copy_edits(self.over(self._base, self._seed))
        for name, table in self._own.items():
            if type(table) is Table:
                other._own[name] = table._copy_edits(Table.over(table._base))
        return other

    def written(self) -> dict[str, Collection[Any] | None]:
        """The top-level values that were written to, with their rows' keys, or None if replaced. This settles first."""
        self.settle()
        written: dict[str, Collection[Any] | None] = {}
        for name in self._written():
            table = self._own.get(name)
            in_place = type(table) is Table and table._base is self._base.get(name)
            written[name] = table._written() if in_place else None  # type: ignore[union-attr]
        return written

    def sides(self, name: str, keys: Collection[Any] | None) -> tuple[Any, Any]:
        """A top-level value at the start and as settled, or some rows of it. Shared, so not for a suite's code."""
        before, after = self._base.get(name, MISSING), self._settled(name)
        return _rows(before, keys), _rows(after, keys)

    def edits(self) -> Iterator[Edit]:
        """What was written, by row where a value has rows."""
        for name, keys in self.written().items():
            if keys is None:
                yield from split_rows(name, *self.sides(name, None))
            else:
                before, after = self._base[name], self._own[name]._own
                for key in keys:
                    yield name, key, before.get(key, MISSING), after.get(key, MISSING)

    def changed_rows(self) -> list[tuple[str, Any, Any, Any]]:
        """(table, key, before, after), for reading only. An absent side is None; a list's keys are its positions.

        A row counts even if only the order of its keys differs.
        """
        return [
            (table, "" if key is MISSING else key, _readable(old), _readable(new))
            for table, key, old, new in self.edits()
            if not same_in_order(old, new) and not (key is MISSING and _no_rows(old) and _no_rows(new))
        ]

    def changes(self) -> list[Change]:
        return [change for edit in self.edits() for change in edit_changes(*edit)]


def _is_table(value: Any) -> bool:
    return type(value) is FrozenDict or type(value) is _Layered


def _rows(value: Any, keys: Collection[Any] | None) -> Any:
    if keys is None or not (type(value) is Table or _is_table(value)):
        if type(value) is Table:
            return dict(value.current_items())
        return dict(value) if type(value) is _Layered else value
    if type(value) is Table:
        return {key: row for key in keys if (row := value._settled(key)) is not MISSING}
    return {key: value[key] for key in keys if key in value}


def _no_rows(value: Any) -> bool:
    return value is MISSING or (isinstance(value, dict | list) and not value)


def _readable(row: Any) -> Any:
    return None if row is MISSING else for_reading(row)


def _merge(old: Any, patch: Any) -> Any:
    """A defaultdict, Counter or the like stays one, whichever side it is on. A frozen patch replaces."""
    if not isinstance(patch, dict) or isinstance(patch, DictLike) or not isinstance(old, dict | _Layered):
        return patch
    merged = copy(patch if type(old) is dict or _is_table(old) else old)
    merged.clear()
    for key, value in {**old, **{key: _merge(old.get(key), value) for key, value in patch.items()}}.items():
        merged[key] = value
    return merged
