"""What a value is made of, one level at a time. Comparing, showing and following a path all go by this."""

import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable, Mapping, Set
from dataclasses import fields
from enum import Enum
from functools import cached_property, lru_cache
from types import BuiltinFunctionType, FunctionType, SimpleNamespace
from typing import Any

from rollmill_envs.signatures import is_library_class
from rollmill_envs.state.values import ATOMS, FrozenDict, FrozenList

PLAIN_DICTS = frozenset({dict, FrozenDict})
_AS_THEY_ARE = ATOMS | PLAIN_DICTS | {list, FrozenList, object}
_WHOLE: Any = (*ATOMS, Enum, type, FunctionType, BuiltinFunctionType)


class Fields(dict[Any, Any]):
    """Parts by name. Only values of one kind can be equal."""

    __slots__ = ("kind", "ordered", "source")

    def __init__(self, parts: Any, kind: type, source: Any, ordered: bool = False) -> None:
        dict.__init__(self, parts)
        self.kind, self.source, self.ordered = kind, source, ordered


class Items(list[Any]):
    """Parts by position."""

    __slots__ = ("kind", "ordered", "source")

    def __init__(self, parts: Iterable[Any], kind: type, ordered: bool = True) -> None:
        list.__init__(self, parts)
        self.kind, self.source, self.ordered = kind, parts, ordered


def opened(value: Any) -> Any:
    """A dict or a list of the value's parts, or the value itself if its own `==` decides."""
    if type(value) in _AS_THEY_ARE:
        return value
    if isinstance(value, OrderedDict | Counter):
        return Fields(value, dict, value, isinstance(value, OrderedDict))
    if isinstance(value, dict | list):
        return value
    if _is(value, "numpy", "ndarray", "generic"):
        plain = value.tolist()
        return Items(plain, type(value)) if isinstance(plain, list) else plain
    if isinstance(value, _WHOLE):
        return value
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Set):
        return Items(value, set, ordered=False)
    if isinstance(value, tuple | deque):
        return Items(value, tuple if isinstance(value, tuple) else deque)
    return _object(value)


def kind_of(parts: Any) -> type | None:
    """Of what `opened` gave. None if it has no parts."""
    if isinstance(parts, dict):
        return parts.kind if type(parts) is Fields else dict
    if isinstance(parts, list):
        return parts.kind if type(parts) is Items else list
    return None


def alias(parts: Any, key: Any) -> str | None:
    """A part's other name: a pydantic field's in JSON, or a named tuple's for a position."""
    kind: Any = type(getattr(parts, "source", None))
    if type(parts) is Items:
        return kind._fields[key] if hasattr(kind, "_fields") else None
    field = getattr(kind, "model_fields", {}).get(key)
    return field.serialization_alias if field else None


def _object(value: Any) -> Any:
    kind: Any = type(value)
    if _is(value, "pydantic.root_model", "RootModel"):
        return opened(value.root)
    if _is(value, "pydantic.main", "BaseModel"):
        declared = {name: item for name, item in vars(value).items() if name in kind.model_fields}
        return Fields(declared | (value.model_extra or {}) | (value.__pydantic_private__ or {}), kind, value)
    if hasattr(kind, "__dataclass_fields__"):
        names = [field.name for field in fields(kind) if field.compare and hasattr(value, field.name)]
        return Fields({name: getattr(value, name) for name in names}, kind, value)
    if hasattr(kind, "__struct_fields__"):
        return Fields({name: getattr(value, name) for name in kind.__struct_fields__}, kind, value)
    if _is(value, "pandas", "DataFrame"):
        columns = _labels(value.columns)
        rows = [dict(zip(columns, row, strict=True)) for row in value.to_numpy(object).tolist()]
        return Fields(zip(_labels(value.index), rows, strict=True) if rows else {"columns": columns}, kind, value, True)
    if _is(value, "pandas", "Series"):
        return Fields(zip(_labels(value.index), value.tolist(), strict=True), kind, value, True)
    if hasattr(kind, "get_secret_value") or (_has_library_equality(kind) and isinstance(value == value, bool)):
        return value
    return _contents(value)


def _is(value: Any, module: str, *names: str) -> bool:
    """Without importing the library."""
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for name in names)


def _labels(index: Iterable[Any]) -> list[Any]:
    """Made distinct, since pandas lets them repeat."""
    seen: Counter[Any] = Counter()
    labels = []
    for label in index:
        label = label if label is None or str(label) != "nan" else "nan"
        seen[label] += 1
        labels.append(label if seen[label] == 1 else (label, seen[label]))
    return labels


@lru_cache(maxsize=1024)
def _has_library_equality(kind: Any) -> bool:
    """A suite's own `__eq__` often looks at an id alone, and would hide what a tool wrote."""
    owner = next(base for base in kind.__mro__ if "__eq__" in vars(base))
    return owner not in (object, SimpleNamespace) and is_library_class(owner)


def _contents(value: Any) -> Any:
    """All that `copy.deepcopy` would copy."""
    recipe = value.__reduce_ex__(4)
    if isinstance(recipe, str):
        return value
    kind = type(value)
    _, arguments, state, items, pairs = [*recipe, *[None] * 3][:5]
    if type(state) is tuple and len(state) == 2 and all(isinstance(part, dict | None) for part in state):
        state = (state[0] or {}) | (state[1] or {})  # Attributes and slots.
    named = state if isinstance(state, dict) else {} if state is None else {"state": state}
    parts = {name: item for name, item in named.items() if type(getattr(kind, str(name), None)) is not cached_property}
    if unnamed := [*(item for item in arguments or () if item is not kind), *(items or ()), *(pairs or ())]:
        parts["(contents)"] = unnamed
    return Fields(parts, kind, value)
