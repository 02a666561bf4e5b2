"""Digests of data and functions, with all of the user's own code and constants that the functions reach.

Libraries count by name only. A variable that the reached code writes to is run-time state, and does not count.
"""

import importlib
import os
import re
import sys
import threading
from collections import ChainMap, deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from fractions import Fraction
from functools import cached_property, partial
from importlib.util import find_spec, resolve_name
from inspect import getattr_static
from pathlib import PurePath
from string import Template
from types import BuiltinFunctionType, CellType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any, get_args, get_origin

from rollmill_envs.digest import digest
from rollmill_envs.identity.bytecode import Reference, summarise
from rollmill_envs.protocol import BaseSuite
from rollmill_envs.signatures import innermost, is_library_file
from rollmill_envs.state.values import ATOMS, MISSING, FrozenDict, FrozenList

_ANY_INSTANCE = 0
_one_at_a_time = threading.RLock()
"""Feeds and sweeps on different threads share a loaded suite, and so its fingerprinter."""


class _Spelled(str):
    """A description that is text already."""

    __slots__ = ()

    def __repr__(self) -> str:
        return self


class Fingerprinter:
    """Call it with a value to get its digest. It remembers plain data, so use a new one when that may have changed."""

    def __init__(self, functions: Iterable[Any]) -> None:
        self._packages: set[str] = set()
        self._written: set[tuple[int, str]] = set()
        """Run-time state, as the id of a namespace or cell and a name."""
        self._data: dict[int, tuple[Any, str]] = {}
        self._seen: dict[int, tuple[int, Any]] = {}
        self._impure = 0
        """Counts visits to anything but plain data."""
        functions = list(functions)
        self.own(functions)
        self._always_written: set[tuple[int, str]] = set()
        self(functions)
        self._always_written = self._written

    def own(self, functions: Iterable[Any]) -> None:
        """Treat the packages of these functions as the user's own, even if they are installed."""
        for function in filter(None, functions):
            package = (getattr(innermost(function), "__module__", None) or "").partition(".")[0]
            if package not in sys.stdlib_module_names:
                self._packages.add(package)

    def __call__(self, value: Any) -> str:
        with _one_at_a_time:
            self._written = self._always_written.copy()
            while True:
                known = len(self._written)
                self._seen = {}
                described = self._describe(value)
                if len(self._written) == known:
                    return digest(ascii(described).encode())

    def _describe(self, value: Any) -> Any:
        if type(value) in ATOMS:
            return value
        if type(value) is FrozenDict:
            return _Spelled(self._spell(value))
        if isinstance(value, Enum):
            return [type(value).__name__, value.name, self._describe(value.value)]
        if isinstance(value, set | frozenset):
            return ["set", sorted(ascii(self._apart(item)) for item in value)]
        if id(value) in self._seen:
            self._impure += 1
            return ["again", self._seen[id(value)][0]]
        self._seen[id(value)] = (len(self._seen), value)
        if isinstance(value, dict | list | tuple | deque | ChainMap | MappingProxyType):
            # Whether two equal containers are one object is an accident, so only a cycle counts as seen.
            described = self._container(value)
            del self._seen[id(value)]
            return described
        self._impure += 1
        return self._object(value)

    def _spell(self, value: Any) -> str:
        """The text of what `_container` would give. State can be large, and this builds nothing but text."""
        spell = self._spell
        if type(value) is FrozenDict:
            if not ATOMS.issuperset(map(type, value)):
                return repr(self._container(value))
            if not value.nested:
                return f"['dict', {[*value.items()]}]"
            pairs = [f"({k!r}, {repr(v) if type(v) in ATOMS else spell(v)})" for k, v in value.items()]
            return f"['dict', [{', '.join(pairs)}]]"
        if type(value) is FrozenList:
            return f"['list', [{', '.join(map(spell, value))}]]" if value.nested else f"['list', {value}]"
        return repr(self._describe(value))

    def _apart(self, value: Any) -> Any:
        """Describe without affecting what follows, for values that come in no fixed order."""
        if type(value) in ATOMS:
            return value
        seen = self._seen.copy()
        described = self._describe(value)
        self._seen = seen
        return described

    def _container(self, value: Any) -> Any:
        describe = self._describe
        if isinstance(value, Mapping):
            return ["dict", [(describe(k), v if type(v) in ATOMS else describe(v)) for k, v in value.items()]]
        return ["list", [item if type(item) in ATOMS else describe(item) for item in value]]

    def _constant(self, value: Any, folder: str) -> Any:
        if isinstance(value, str | PurePath) and _is_near(str(value), folder):
            return ["path", os.path.relpath(value, folder)]
        if id(value) in self._data:
            return self._data[id(value)][1]
        before = self._impure
        described = self._describe(value)
        if self._impure == before and type(value) not in ATOMS:
            described = digest(ascii(described).encode())
            self._data[id(value)] = (value, described)
        return described

    def _object(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType):
            return self._describe([value.__func__, value.__self__])
        if isinstance(value, partial):
            return self._describe([value.func, value.args, value.keywords])
        if isinstance(value, property | cached_property):
            return self._describe(value.fget if isinstance(value, property) else value.func)
        if isinstance(value, ModuleType):
            return self._members(vars(value), _folder(vars(value))) if self._is_own(value) else value.__name__
        if get_origin(value) is not None:
            return self._describe([get_origin(value), get_args(value)])
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, re.Pattern):
            return [value.pattern, value.flags]
        if isinstance(value, str | int | float | PurePath | Fraction | range):
            return str(value)
        if isinstance(value, BaseSuite):
            return "suite"
        kind = type(value)
        if hasattr(kind, "tolist") or hasattr(kind, "to_dict"):
            with suppress(TypeError):
                return self._describe(value.tolist() if hasattr(kind, "tolist") else value.to_dict())
        if (
            self._is_own(sys.modules.get(kind.__module__))
            or isinstance(value, SimpleNamespace | Template)
            or is_dataclass(kind)
        ):
            return [self._describe(kind), self._members(_attributes(value), os.sep, id(value), _ANY_INSTANCE)]
        wrapped = getattr_static(value, "__wrapped__", None)
        name = value.__qualname__ if isinstance(value, BuiltinFunctionType) else kind.__qualname__
        return self._describe(value.__wrapped__) if wrapped is not None else name

    def _is_own(self, module: ModuleType | None) -> bool:
        return module is None or self._is_own_scope(vars(module))

    def _is_own_scope(self, scope: Mapping[str, Any]) -> bool:
        package = str(scope.get("__name__")).partition(".")[0]
        if package in sys.stdlib_module_names and "__file__" not in scope:
            return False
        return package in self._packages or not is_library_file(scope.get("__file__") or "")

    def _class(self, kind: type) -> Any:
        module = sys.modules.get(kind.__module__)
        if not self._is_own(module):
            return kind.__qualname__
        members = {name: value for name, value in vars(kind).items() if not _is_machinery(kind, name, value)}
        fields = {
            name: [field.annotation, field.default, field.default_factory, field.metadata]
            for name, field in getattr(kind, "__pydantic_fields__", {}).items()
        }
        for name, field in getattr(kind, "__dataclass_fields__", {}).items():
            fields[name] = [field.default, field.default_factory, field.compare]
        folder = _folder(vars(module)) if module else os.sep
        return [kind.__name__, self._describe([kind.__bases__, fields]), self._members(members, folder, id(kind))]

    def _members(self, scope: Mapping[str, Any], folder: str, *owners: int) -> Any:
        return [
            (name, self._constant(value, folder))
            for name, value in sorted(scope.items())
            if (not name.startswith("__") or isinstance(value, FunctionType))
            and not any((owner, name) in self._written for owner in (id(scope), *owners))
        ]

    def _function(self, function: FunctionType) -> Any:
        scope = function.__globals__
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if not self._is_own_scope(scope):
            # A library's decorator or factory: what matters is the user's code inside it.
            inside = [
                value
                for value in map(_contents, cells.values())
                if isinstance(value, FunctionType) or type(value) in ATOMS
            ]
            return [function.__code__.co_qualname, self._describe([getattr(function, "__wrapped__", None), inside])]
        summary = summarise(function.__code__)
        if function.__name__ not in ("__init__", "__post_init__"):
            self._written.update(
                self._resolve(reference, scope, cells, written=True)[0] for reference in summary.writes
            )
        folder = _folder(scope)
        used = []
        for reference in summary.reads:
            place, value = self._resolve(reference, scope, cells)
            if place not in self._written:
                used += [(reference, self._constant(value, folder))] if value is not MISSING else []
            elif reference[-1] in dir(kind := value if isinstance(value, type) else type(value)):
                # A method of something that changes: its code counts, though its contents do not.
                used += [(reference, self._describe(kind))] if self._is_own(sys.modules.get(kind.__module__)) else []
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        imported = [module for entry in summary.imports for module in self._import(*entry, scope)]
        return [summary.digest, used, [self._constant(value, folder) for value in defaults], self._describe(imported)]

    def _import(self, name: str, level: int, names: tuple[str, ...], scope: dict[str, Any]) -> list[Any]:
        """What an import inside a function would give, if it is the user's own code."""
        try:
            name = resolve_name("." * level + name, scope.get("__package__"))
            top = name.partition(".")[0]
            spec = None if level else find_spec(top)
            if not level and not (
                spec
                and spec.origin not in ("built-in", "frozen")
                and self._is_own_scope({"__name__": top, "__file__": spec.origin})
            ):
                return []
            module = importlib.__import__(name, fromlist=names or ("__name__",))
        except (ImportError, ValueError):
            return []
        kept = [member for member in names if (id(vars(module)), member) not in self._written]
        return [getattr(module, member, None) for member in kept] if names else [module]

    def _resolve(
        self, reference: Reference, scope: dict[str, Any], cells: dict[str, CellType], written: bool = False
    ) -> tuple[tuple[int, str], Any]:
        """Follow a reference through the user's modules to the variable that it means: its place and its value."""
        name, *attributes = reference
        if name == "self" and name not in cells:
            return (_ANY_INSTANCE, "".join(attributes[:1])), MISSING
        if name in cells:
            place, value = (id(cells[name]), ""), _contents(cells[name])
        else:
            place, value = (id(scope), name), MISSING if name.startswith("__") else scope.get(name, MISSING)
        while attributes and isinstance(value, ModuleType) and self._is_own(value):
            name = attributes.pop(0)
            place, value = (id(vars(value)), name), vars(value).get(name, MISSING)
        if written and attributes:
            place = (id(value), attributes[0])
        return place, value


def _is_machinery(kind: type, name: str, value: Any) -> bool:
    """What abc, pydantic, enum, dataclasses and namedtuple add to a class, which changes with their versions."""
    if isinstance(value, FunctionType) and name.startswith("_"):
        inner = innermost(value)
        made_up = is_dataclass(kind) and isinstance(inner, FunctionType) and inner.__code__.co_filename == "<string>"
        return made_up or getattr(inner, "__globals__", {}).get("__name__") in sys.stdlib_module_names
    return name.startswith(("_abc_", "model_")) or (issubclass(kind, Enum) and name.startswith("_"))


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _attributes(value: Any) -> dict[str, Any]:
    slots = [name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ())]
    attributes = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
    return {
        name: item
        for name, item in attributes.items()
        if not isinstance(getattr(type(value), name, None), cached_property)
    }


def _folder(scope: Mapping[str, Any]) -> str:
    return os.path.dirname(os.path.abspath(scope.get("__file__") or os.sep))


def _is_near(path: str, folder: str) -> bool:
    """Whether a path seems made from `__file__`, and so changes when the suite is moved."""
    parent = os.path.dirname(folder)
    return folder != os.sep and (path + os.sep).startswith((folder if parent == os.sep else parent) + os.sep)
