"""A trial's view of a table of upstream's. Its tools check the classes of rows, so they get real ones, not proxies."""

import json
import pickle
from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from typing import Any

from pydantic import BaseModel

Table = dict[str, Any]


def plain(row: Any) -> Any:
    return row.model_dump(warnings=False) if isinstance(row, BaseModel) else row


def as_hashed(row: Any) -> str:
    """The row's part of the text that upstream hashes, in which 1 is not 1.0."""
    return json.dumps(plain(row), sort_keys=True, default=str)


class Rows(Mapping[str, Any]):
    """A row that is looked up by key is copied. A scan gives the shared rows, unless tools write while they scan."""

    __slots__ = ("_copied", "_own", "_shared", "_writes_in_scans")

    def __init__(self, shared: Table, copied: list[tuple["Rows", str]], writes_in_scans: bool = False) -> None:
        """Each row that is copied joins `copied`."""
        self._shared, self._copied, self._writes_in_scans = shared, copied, writes_in_scans
        self._own: Table = {}

    def __getitem__(self, key: str) -> Any:
        if key not in self._own:
            self._own[key] = pickle.loads(pickle.dumps(self._shared[key]))
            self._copied.append((self, key))
        return self._own[key]

    def __setitem__(self, key: str, row: Any) -> None:
        self._own[key] = row

    def __contains__(self, key: object) -> bool:
        return key in self._shared or key in self._own

    def __iter__(self) -> Iterator[str]:
        return iter(self._merged())

    def __len__(self) -> int:
        return len(self._merged())

    def items(self) -> ItemsView[str, Any]:
        return super().items() if self._writes_in_scans else self._merged().items()

    def values(self) -> ValuesView[Any]:
        return super().values() if self._writes_in_scans else self._merged().values()

    def _merged(self) -> Table:
        return self._shared | self._own if self._own else self._shared

    def drop_if_unchanged(self, key: str) -> None:
        if not self._changed(key):
            del self._own[key]

    def edits(self) -> Iterator[tuple[str, Any, Any]]:
        """Key, before and after, as plain data. Before is None for a new row."""
        return ((key, plain(self._shared.get(key)), plain(row)) for key, row in self._own.items() if self._changed(key))

    def _changed(self, key: str) -> bool:
        own, shared = plain(self._own[key]), plain(self._shared.get(key))
        return bool(own != shared or as_hashed(own) != as_hashed(shared))
