"""The three forms of a value: frozen and shared, a private copy, and a lazy view.

Whatever outlives a tool call is frozen, so sharing it is safe. Tools get copies and views, and `freeze` turns what they
leave behind into frozen values again, reusing every part that they did not change. Only dicts and lists can be
made read-only, so a frozen value that holds any other writable object is never handed out.
"""

from collections.abc import Callable, Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from itertools import chain
from operator import is_
from typing import Any, NoReturn
from uuid import UUID

from rollmill_envs.errors import InfrastructureError
from rollmill_envs.images import Image
from rollmill_envs.state.copying import is_exact_copy, private_copy

ATOMS = frozenset({str, int, float, bool, type(None), bytes, date, datetime, time, timedelta, Decimal, UUID, Image})
"""Immutable types, which are never copied."""

MISSING: Any = object()

_LENT, _WRITTEN = 1, 2
_RECORDS = 2
_MANY_RECORDS = 8

_DICT_WRITES = ("__setitem__", "__delitem__", "__ior__", "clear", "pop", "popitem", "setdefault", "update")
_LIST_WRITES = ("__setitem__", "__delitem__", "__iadd__", "__imul__", "append", "clear", "extend", "insert", "pop")


class DictLike(dict[Any, Any]):
    """A dict of ours. Its copies and pickles are plain dicts."""

    __slots__ = ()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())

    def __eq__(self, other: object) -> bool:
        # dict's own reads the other side's storage, which a table may leave unfilled.
        return NotImplemented if hasattr(type(other), "_scan") else dict.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other


class FrozenDict(DictLike):
    __slots__ = ("nested", "writable")
    nested: tuple[Any, ...]
    """The keys whose values are not atoms."""
    writable: tuple[Any, ...]
    """The keys whose values are, or hold, objects that cannot be made read-only."""


class FrozenList(list[Any]):
    __slots__ = ("nested", "writable")
    nested: int
    """False if it holds only atoms, _RECORDS if many dicts of atoms, as a log does, and otherwise True."""
    writable: bool

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return list, (), None, iter(self)


class FlatView(DictLike):
    """A shallow copy of a frozen dict of atoms, which knows whether it was written to."""

    __slots__ = ("source", "touched")
    source: FrozenDict
    touched: int
    """0, or _LENT once a nested value has been handed out, or _WRITTEN."""

    def __getattr__(self, name: str) -> Any:
        # dataclasses.asdict and the like copy with type(row)(items), which sets neither slot.
        if name not in FlatView.__slots__:
            raise AttributeError(f"'dict' object has no attribute {name!r}")
        return freeze({}) if name == "source" else _WRITTEN


class View(FlatView):
    """The same for any frozen dict. A nested value becomes private when it is first asked for."""

    __slots__ = ()

    def __getitem__(self, key: Any) -> Any:
        value = dict.__getitem__(self, key)
        if type(value) not in ATOMS and value is self.source.get(key):
            value = view(value)
            dict.__setitem__(self, key, value)
            self.touched = self.touched or _LENT
        return value

    def __iter__(self) -> Iterator[Any]:
        # Overriding this makes dict(row), {**row}, copy() and | read through __getitem__.
        return dict.__iter__(self)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


def _refuse(self: Any, *args: Any, **kwargs: Any) -> NoReturn:
    raise InfrastructureError(
        "This value is shared between trials and read-only. Change db[table][key], or a deepcopy."
    )


def _touching(method: Callable[..., Any]) -> Callable[..., Any]:
    def write(self: FlatView, /, *args: Any, **kwargs: Any) -> Any:
        self.touched = _WRITTEN
        return method(self, *args, **kwargs)

    return write


def _exposing(method: Callable[..., Any]) -> Callable[..., Any]:
    def expose(self: View, /, *args: Any) -> Any:
        for key in self.source.nested:
            self.get(key)
        return method(self, *args)

    return expose


for _name in _DICT_WRITES:
    setattr(FrozenDict, _name, _refuse)
    setattr(FlatView, _name, _touching(getattr(dict, _name)))
for _name in (*_LIST_WRITES, "remove", "reverse", "sort"):
    setattr(FrozenList, _name, _refuse)
for _name in ("items", "values", "pop", "popitem", "setdefault"):
    setattr(View, _name, _exposing(getattr(FlatView, _name)))


def is_writable(value: Any) -> bool:
    """Whether anything in a frozen value could be changed by whoever held it."""
    kind = type(value)
    if kind is FrozenDict or kind is FrozenList:
        return bool(value.writable)
    if kind is tuple or kind is frozenset:
        return any(map(is_writable, value))
    return kind not in ATOMS and value is not MISSING and not isinstance(value, Enum)


def for_reading(value: Any) -> Any:
    """A frozen value itself where that is safe, and otherwise a copy."""
    return thaw(value) if is_writable(value) else value


def thaw(value: Any) -> Any:
    """A private copy of a frozen value, made of plain dicts and lists."""
    kind = type(value)
    if kind is FrozenDict:
        copy = {**value}
        for key in value.nested:
            copy[key] = thaw(copy[key])
        return copy
    if kind is FrozenList:
        return list(map(dict.copy if value.nested == _RECORDS else thaw, value)) if value.nested else value[:]
    return value if kind in ATOMS else private_copy(value)


def view(value: Any) -> Any:
    """A private stand-in for a frozen value, which copies only the levels that are read."""
    kind = type(value)
    if kind is FrozenDict and not value.writable:
        copy = View(value) if value.nested else FlatView(value)
        copy.source = value
        copy.touched = 0
        return copy
    if kind is FrozenList and value.nested:
        # A real list: heapq and the like go around the methods of a subclass.
        return list(map(view, value))
    return thaw(value)


def freeze(value: Any, old: Any = None) -> Any:
    """A frozen copy that shares its unchanged parts with the frozen `old`, and is `old` if nothing changed."""
    kind = type(value)
    if kind is dict:
        return _freeze_dict(value.copy(), old)
    if kind in ATOMS or kind is FrozenDict or kind is FrozenList:
        return value
    if kind is list:
        return _freeze_list(value, old)
    if kind is View or kind is FlatView:
        return _freeze_view(value) if value.touched else value.source
    if isinstance(value, DictLike):
        return _freeze_dict(dict(value.items()), old)
    return old if kind is type(old) and is_exact_copy(value, old) else private_copy(value)


def _freeze_view(value: FlatView) -> FrozenDict:
    source = value.source
    if value.touched == _WRITTEN:
        return _freeze_dict(dict(dict.items(value)), source)
    changed = {}
    for key in source.nested:
        item, old = dict.__getitem__(value, key), source[key]
        if item is not old and (item := freeze(item, old)) is not old:
            changed[key] = item
    return _freeze_dict({**source, **changed}, None) if changed else source


def _freeze_dict(fields: dict[Any, Any], old: Any) -> FrozenDict:
    if type(old) is FrozenDict:
        for key in old.nested:
            if key in fields:
                fields[key] = freeze(fields[key], old[key])
        if all(map(is_, fields.values(), old.values())) and [*fields] == [*old]:
            return old
    nested: tuple[Any, ...] = ()
    writable: tuple[Any, ...] = ()
    if not ATOMS.issuperset(map(type, fields.values())):
        nested = tuple([key for key, value in fields.items() if type(value) not in ATOMS])
        earlier = old if type(old) is FrozenDict else {}
        holders = []
        for key in nested:
            item = fields[key]
            if type(item) is not FrozenDict and type(item) is not FrozenList and item is not earlier.get(key):
                item = fields[key] = freeze(item)
            if item.writable if type(item) is FrozenDict or type(item) is FrozenList else is_writable(item):
                holders.append(key)
        writable = tuple(holders)
    frozen = FrozenDict(fields)
    frozen.nested, frozen.writable = nested, writable
    return frozen


def _freeze_list(items: list[Any], old: Any) -> FrozenList:
    comparable = type(old) is FrozenList
    nested: int = not ATOMS.issuperset(map(type, items))
    unchecked = items
    if comparable and old.nested == _RECORDS and _are_copies(items[: len(old)], old):
        unchecked = list(map(freeze, items[len(old) :]))
        items = old + unchecked
    elif nested:
        earlier = old if comparable else ()
        unchecked = items = [*map(freeze, items, earlier), *map(freeze, items[len(earlier) :])]
    if comparable and len(items) == len(old) and all(map(is_, items, old)):
        return old  # type: ignore[no-any-return]
    frozen = FrozenList(items)
    if len(items) >= _MANY_RECORDS and all(type(item) is FrozenDict and not item.nested for item in unchecked):
        nested = _RECORDS
    frozen.nested, frozen.writable = nested, bool(nested) and any(map(is_writable, unchecked))
    return frozen


def _are_copies(records: list[Any], old: FrozenList) -> bool:
    """Whether dicts still hold the very same keys and atoms. No Python code runs for each, as a log may be long."""
    if {*map(type, records)} != {dict} or [*map(len, records)] != [*map(len, old)]:
        return False
    flat = chain.from_iterable
    keys = map(is_, flat(records), flat(old))
    return all(keys) and all(map(is_, flat(map(dict.values, records)), flat(map(dict.values, old))))
