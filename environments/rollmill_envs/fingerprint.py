"""Digests of a suite's data, the same in every process. Code counts by name only: its source is digested apart."""

import os
from collections import ChainMap, deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from fractions import Fraction
from pathlib import PurePath
from types import MappingProxyType, SimpleNamespace
from typing import Any

from rollmill_envs.digest import digest
from rollmill_envs.disk.fixture import Fixture
from rollmill_envs.signatures import is_library_class, name_of
from rollmill_envs.state.values import ATOMS, FrozenDict, FrozenList


class _Spelled(str):
    """A description that is text already."""

    __slots__ = ()

    def __repr__(self) -> str:
        return self


def fingerprint(value: Any) -> str:
    return digest(ascii(_describe(value, ())).encode())


def without_folders(value: Any) -> Any:
    """With the absolute paths of files cut down to their names, since a suite may move, or be sent to other nodes."""
    if isinstance(value, Mapping):
        return {key: without_folders(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(without_folders, value))
    is_path = isinstance(value, str) and value.startswith(os.sep) and os.path.exists(value)
    return os.path.basename(value) if is_path else value


def _describe(value: Any, within: tuple[int, ...]) -> Any:
    if type(value) in ATOMS:
        return value
    if type(value) is FrozenDict:
        return _Spelled(_spell(value))
    if id(value) in within:
        return ["again", within.index(id(value))]
    within = (*within, id(value))
    if isinstance(value, Enum):
        return [type(value).__name__, value.name, _describe(value.value, within)]
    if isinstance(value, set | frozenset):
        return ["set", sorted(ascii(_describe(item, within)) for item in value)]
    if isinstance(value, dict | list | tuple | deque | ChainMap | MappingProxyType):
        return _container(value, within)
    return _object(value, within)


def _container(value: Any, within: tuple[int, ...]) -> Any:
    if isinstance(value, Mapping):
        return ["dict", [(_describe(key, within), _describe(item, within)) for key, item in value.items()]]
    return ["list", [_describe(item, within) for item in value]]


def _spell(value: Any) -> str:
    """The text of what `_container` would give. State can be large, and this builds nothing but text."""
    if type(value) is FrozenDict:
        if not ATOMS.issuperset(map(type, value)):
            return repr(_container(value, ()))
        if not value.nested:
            return f"['dict', {[*value.items()]}]"
        pairs = [f"({key!r}, {repr(item) if type(item) in ATOMS else _spell(item)})" for key, item in value.items()]
        return f"['dict', [{', '.join(pairs)}]]"
    if type(value) is FrozenList:
        return f"['list', [{', '.join(map(_spell, value))}]]" if value.nested else f"['list', {value}]"
    return repr(_describe(value, ()))


def _object(value: Any, within: tuple[int, ...]) -> Any:
    kind = type(value)
    if isinstance(value, Fixture):
        return [kind.__name__, value.original.digest, *filter(None, [value.now])]
    if isinstance(value, PurePath):
        return value.name if value.is_absolute() else str(value)
    if isinstance(value, str | int | float | Fraction | range):
        return str(value)
    if callable(value):
        return name_of(value)
    if hasattr(kind, "tolist") or hasattr(kind, "to_dict"):
        with suppress(TypeError):
            return _describe(value.tolist() if hasattr(kind, "tolist") else value.to_dict(), within)
    # A library's object, such as a client or a lock, holds things that differ from process to process.
    if not is_library_class(kind) or is_dataclass(kind) or isinstance(value, SimpleNamespace):
        slots = [name for base in kind.__mro__ for name in getattr(base, "__slots__", ())]
        fields = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
        named = sorted((name, item) for name, item in fields.items() if not name.startswith("__"))
        return [kind.__name__, _describe(named, within)]
    return kind.__qualname__
