"""A dict that keeps its own writes on top of a shared, frozen one."""

from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from operator import itemgetter
from typing import Any, NoReturn, Self

from rollmill_envs.errors import InfrastructureError
from rollmill_envs.state.values import ATOMS, MISSING, DictLike, FlatView, View, freeze, is_writable, thaw, view

# json.dumps takes a dict with empty storage for {}. Encoders that read only the storage fail on this instead of lying.
_STORAGE = {object(): "use dict(table) to get a plain dict"}
_NONE_REMOVED: Any = frozenset()
_LARGEST_FILLED = 4096
_FEW_OBJECTS = 8
_store, _store_all, _empty = dict.__setitem__, dict.update, dict.clear


class MissingRow(KeyError):
    """A table has no row with this key."""


class _Withheld:
    """Stands in a table's storage for a shared object."""

    def __init__(self, kind: type) -> None:
        self._kind = kind

    def __eq__(self, other: object) -> NoReturn:
        raise InfrastructureError(
            f"A {type(other).__name__} was compared with a table's {self._kind.__name__} without going through the "
            "table. Put the table on the left of ==, or compare with dict(table)."
        )


class Overlay(DictLike):
    """Behaves as a dict, insertion order included. Nothing in it costs more for a larger base, apart from scans."""

    __slots__ = ("_base", "_holds_objects", "_open", "_own", "_removed", "filled")
    _missing: type[KeyError] = KeyError
    _base: Mapping[Any, Any]
    _own: dict[Any, Any]
    """Settled values that replace or follow the base's. MISSING holds the place of a new key until it settles."""
    _removed: set[Any]
    """Keys that have lost their place in the base's order."""
    _open: dict[Any, Any]
    """Values handed out or assigned since the last `settle`."""
    _holds_objects: bool
    """Whether a writable value was ever settled here."""
    filled: bool
    """Whether the dict's own storage holds the rows. Native code reads that: orjson, pydantic, a defaultdict's ==."""

    def __new__(cls, *args: Any, **fields: Any) -> Any:
        # dataclasses.asdict and the like copy with type(table)(items).
        return dict(*args, **fields)

    @classmethod
    def over(cls, base: Mapping[Any, Any]) -> Self:
        self = dict.__new__(cls)
        _store_all(self, _STORAGE)
        self._base, self._own, self._removed, self._open = base, {}, _NONE_REMOVED, {}
        self.filled = self._holds_objects = False
        return self

    def _settled(self, key: Any) -> Any:
        if key in self._own:
            return self._own[key]
        return MISSING if key in self._removed else self._base.get(key, MISSING)

    def _is_appended(self, key: Any) -> bool:
        return key in self._removed or key not in self._base

    def _copy_edits(self, other: Self) -> Self:
        other._own, other._holds_objects = self._own.copy(), self._holds_objects
        other._removed = set(self._removed) if self._removed else _NONE_REMOVED
        return other

    def _written(self) -> list[Any]:
        """The keys of the settled values that were written to or removed."""
        return [*self._own, *sorted(self._removed.difference(self._own), key=str)]

    def _scan(self) -> Iterator[tuple[Any, Any]]:
        return ((key, self[key]) for key in self)

    def __contains__(self, key: Any) -> bool:
        return key in self._own or (key in self._base and key not in self._removed)

    def __setitem__(self, key: Any, value: Any) -> None:
        if key not in self:
            self._own[key] = MISSING
        self._open[key] = value

    def __delitem__(self, key: Any) -> None:
        if key not in self:
            raise self._missing(key)
        self._open.pop(key, None)
        self._own.pop(key, None)
        if key in self._base:
            self._removed = self._removed or set()
            self._removed.add(key)

    def __len__(self) -> int:
        return len(self._base) - len(self._removed) + sum(map(self._is_appended, self._own))

    def __bool__(self) -> bool:
        return bool(self._own) or len(self._base) > len(self._removed)

    def __iter__(self) -> Iterator[Any]:
        appended = list(filter(self._is_appended, self._own))
        for key in self._base:
            if key not in self._removed:
                yield key
        yield from filter(self._own.__contains__, appended)

    def __reversed__(self) -> Iterator[Any]:
        yield from filter(self._is_appended, reversed(list(self._own)))
        yield from (key for key in reversed(self._base.keys()) if key not in self._removed)  # type: ignore[call-overload]

    def __eq__(self, other: object) -> bool:
        return self.copy() == (other.copy() if isinstance(other, Overlay) else other)

    def __repr__(self) -> str:
        return repr(self.copy())

    def __or__(self, other: Any) -> Any:
        return self.copy() | other

    def __ror__(self, other: Any) -> Any:
        return other | self.copy()

    def __ior__(self, other: Any) -> Self:
        self.update(other)
        return self

    def keys(self) -> Any:
        return _Keys(self)

    def values(self) -> Any:
        return _Values(self)

    def items(self) -> Any:
        return _Items(self)

    def copy(self) -> dict[Any, Any]:
        return dict(self._scan())

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def pop(self, key: Any, default: Any = MISSING) -> Any:
        if default is not MISSING and key not in self:
            return default
        value = self[key]
        del self[key]
        return value

    def popitem(self) -> tuple[Any, Any]:
        for key in reversed(self):
            return key, self.pop(key)
        raise KeyError("popitem(): dictionary is empty")

    def update(self, other: Any = (), /, **fields: Any) -> None:
        for key, value in dict(other, **fields).items():
            self[key] = value

    def clear(self) -> None:
        self._open, self._own, self._removed = {}, {}, set(self._base)


class Table(Overlay):
    """Rows by key. A lookup gives a plain private copy of the row, and a scan gives lazy views."""

    __slots__ = ()
    _missing = MissingRow

    def fill(self) -> None:
        """This copies the table's index, which is too slow for a very large one."""
        base: Any = self._base
        if self.filled or len(base) > _LARGEST_FILLED:
            return
        _empty(self)
        for layer in (base,) if isinstance(base, dict) else reversed(base.maps):
            _store_all(self, layer)
        for key in self._removed:
            dict.__delitem__(self, key)
        _store_all(self, self._own)
        self.filled = True
        if base.writable or self._holds_objects:
            objects = self._objects()
            if len(objects) > _FEW_OBJECTS:
                _store_all(self, dict.fromkeys(objects, _Withheld(type(self._settled(objects[0])))))
            else:
                for key in objects:
                    self[key]
        if self._open:
            _store_all(self, self._open)

    def _objects(self) -> list[Any]:
        """The keys of the settled rows that must not be shared."""
        base: Any = self._base
        keys = [key for key in base.writable if key not in self._own and key not in self._removed]
        return keys + [key for key, row in self._own.items() if is_writable(row)] if self._holds_objects else keys

    def __setitem__(self, key: Any, value: Any) -> None:
        Overlay.__setitem__(self, key, value)
        if self.filled:
            _store(self, key, value)

    def __delitem__(self, key: Any) -> None:
        Overlay.__delitem__(self, key)
        if self.filled:
            dict.__delitem__(self, key)

    def clear(self) -> None:
        Overlay.clear(self)
        if self.filled:
            _empty(self)

    def __getitem__(self, key: Any) -> Any:
        row = self._open.get(key, MISSING)
        if row is MISSING:
            settled = self._settled(key)
            if settled is MISSING:
                raise MissingRow(key)
            if type(settled) in ATOMS:
                return settled
            row = self._open[key] = thaw(settled)
            if self.filled:
                _store(self, key, row)
        return row

    def _settled_items(self) -> Iterable[tuple[Any, Any]]:
        if not self._own and not self._removed:
            return self._base.items()
        return ((key, self._settled(key)) for key in self)

    def _scan(self) -> Iterator[tuple[Any, Any]]:
        for key, settled in self._settled_items():
            if key in self._open:
                yield key, self._open[key]
            elif key not in self._removed or key in self._own:
                row = self._open[key] = view(settled)
                if self.filled:
                    _store(self, key, row)
                yield key, row

    def shared_items(self) -> Iterable[tuple[Any, Any]]:
        """Scan (key, row) at the speed of a plain dict. The rows are for reading only."""
        for key in self._objects():
            self[key]  # They cannot be made read-only, so they are copied.
        return self.current_items()

    def current_items(self) -> Iterable[tuple[Any, Any]]:
        """The rows as they are held, shared objects included. Not for a suite's code."""
        if self._removed:
            return [(key, self._open[key] if key in self._open else self._settled(key)) for key in self]
        if self._own or self._open:
            return {**self._base, **self._own, **self._open}.items()
        return self._base.items()

    def settle(self) -> None:
        for key, row in self._open.items():
            settled = self._settled(key)
            if (type(row) is FlatView or type(row) is View) and not row.touched and row.source is settled:
                continue
            frozen = freeze(row, settled)
            if frozen is not settled:
                self._own[key] = frozen
                if type(frozen) not in ATOMS and is_writable(frozen):
                    self._holds_objects = True
        self._open.clear()
        self.unfill()

    def unfill(self) -> None:
        if self.filled:
            self.filled = False
            _empty(self)
            _store_all(self, _STORAGE)


class _Keys(KeysView[Any]):
    _mapping: Overlay

    def __reversed__(self) -> Iterator[Any]:
        return reversed(self._mapping)

    def __repr__(self) -> str:
        return f"dict_keys({list(self)})"


class _Values(ValuesView[Any]):
    _mapping: Overlay

    def __iter__(self) -> Iterator[Any]:
        return map(itemgetter(1), self._mapping._scan())

    def __reversed__(self) -> Iterator[Any]:
        return map(self._mapping.__getitem__, reversed(self._mapping))

    def __repr__(self) -> str:
        return f"dict_values({list(self)})"


class _Items(ItemsView[Any, Any]):
    _mapping: Overlay

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return self._mapping._scan()

    def __reversed__(self) -> Iterator[tuple[Any, Any]]:
        return ((key, self._mapping[key]) for key in reversed(self._mapping))

    def __repr__(self) -> str:
        return f"dict_items({list(self)})"
