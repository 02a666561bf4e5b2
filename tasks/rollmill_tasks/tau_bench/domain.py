"""One domain's files, read once per process, and one trial's database."""

from collections import ChainMap
from collections.abc import Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from rollmill_envs.digest import digest
from rollmill_envs.errors import InputError
from rollmill_envs.grade import Change
from rollmill_envs.protocol import Observation, Prompt
from rollmill_envs.state.snapshot import BaseState
from rollmill_tasks.tau_bench import state_hash
from rollmill_tasks.tau_bench.data.layout import TABLES
from rollmill_tasks.tau_bench.tools import airline, retail
from rollmill_tasks.tau_bench.tools.toolbox import Row

T = TypeVar("T")

_NEVER_WRITTEN = frozenset({"flights", "products"})
_REPAIR = "Run `rollmill data get tau-bench --force` to restore it."


def read_json(path: Path, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_bytes(), type=shape)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise InputError(f"Cannot read {path}: {error}. {_REPAIR}") from error


class Domain:
    def __init__(self, folder: Path) -> None:
        self.name = folder.name
        self.folder = folder
        self.toolbox = airline.tools if self.name == "airline" else retail.tools
        self.texts = read_json(folder / "messages.json", dict[str, list[str]])
        for tool, names in self.toolbox.reply_names.items():
            if len(self.texts.get(tool, ())) != len(names):
                raise InputError(f"{folder / 'messages.json'} needs {len(names)} texts for {tool}. {_REPAIR}")
        policy = (folder / "wiki.md").read_text(encoding="utf-8-sig")
        self.prompt = Prompt((policy,), tuple(read_json(folder / "tools.json", list[Row])))
        tables = {table: read_json(folder / f"{table}.json", dict[str, Row]) for table in TABLES[self.name]}
        self.base = BaseState({table: rows for table, rows in tables.items() if table not in _NEVER_WRITTEN})
        self.shared: dict[str, Any] = {table: rows for table, rows in tables.items() if table in _NEVER_WRITTEN}
        if self.name == "airline":
            self.shared["airports"] = read_json(folder / "airports.json", dict[str, str])

    @cached_property
    def identity(self) -> dict[str, str]:
        return {
            "database": digest([digest((self.folder / f"{table}.json").read_bytes()) for table in TABLES[self.name]]),
            "policy": digest(self.prompt.system),
            "tools": digest([self.prompt.tools, self.texts, self.shared.get("airports")]),
        }

    @cached_property
    def hasher(self) -> state_hash.DatabaseHasher:
        tables = ChainMap(self.shared, self.base.fork())
        return state_hash.DatabaseHasher({table: tables[table] for table in TABLES[self.name]})


load_domain = cache(Domain)


class Database:
    """A private view of a domain's tables, changed through its tools."""

    __slots__ = ("_domain", "_snapshot")

    def __init__(self, domain: Domain) -> None:
        self._domain = domain
        self._snapshot = domain.base.fork()

    def run(self, name: str, arguments: Mapping[str, Any]) -> Observation:
        tables = ChainMap(self._domain.shared, self._snapshot)
        observation = self._domain.toolbox.run(name, arguments, tables, self._domain.texts)
        self._snapshot.settle()
        return observation

    def effects(self) -> state_hash.Effects:
        return state_hash.effects(self._snapshot.edits())

    def changes(self) -> list[Change]:
        return self._snapshot.changes()

    def upstream_hash(self) -> str:
        """What upstream's `get_data_hash` gives for this state."""
        return self._domain.hasher.hash(self.effects())
