"""The four domains: their tasks, and how each makes a trial's world without reading its database again."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from functools import cache, cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import msgspec

from rollmill_envs.errors import InputError
from rollmill_envs.protocol import Prompt
from rollmill_tasks.tau2_bench.files import DOMAINS, files_under, verify
from rollmill_tasks.tau2_bench.rows import Table
from rollmill_tasks.tau2_bench.upstream import load_package, load_prompts, next_uuid
from rollmill_tasks.tau2_bench.world import Edit, Tables, World

DOMAIN_NAMES = ("airline", "retail", "telecom", "banking_knowledge")

Schemas = tuple[Mapping[str, Any], ...]
Start = Callable[[int], World]
"""Makes a task's first state afresh, from a seed for generated ids."""


class _Id(msgspec.Struct):
    id: str


class Domain(ABC):
    """`task` is one of upstream's `Task` objects throughout."""

    retrieval: str | None = None

    def __init__(self, checkout: Path, name: str) -> None:
        verify(checkout, name)
        self.name, self.checkout, self.folder = name, checkout, checkout / DOMAINS / name
        self.package, self.prompts = load_package(checkout), load_prompts(checkout)
        self.records = {msgspec.json.decode(record, type=_Id).id: record for record in self._read_tasks()}
        """Each task as JSON, in upstream's order."""
        self._prompts: dict[str, Prompt] = {}

    def task_ids(self, split: str) -> list[str]:
        splits = self._read_splits()
        if split not in splits:
            raise InputError(f"tau2-bench's {self.name} has no split {split!r}. Choose from: {', '.join(splits)}.")
        chosen = set(splits[split])
        return [task_id for task_id in self.records if task_id in chosen]

    def read_task(self, task_id: str) -> Any:
        return self.package.module("data_model.tasks").Task.model_validate(msgspec.json.decode(self.records[task_id]))

    def prompt(self, task: Any) -> Prompt:
        policy = self._policy(task)
        if policy not in self._prompts:
            system = self.prompts.agent.format(domain_policy=policy, agent_instruction=self.prompts.agent_instruction)
            self._prompts[policy] = Prompt((system,), self._agent_tools)
        return self._prompts[policy]

    def user_tools(self, task: Any) -> Schemas:
        """As upstream, a task that names an unknown tool gives its user none."""
        names = set(self._user_tools if task.user_tools is None else task.user_tools)
        known = names <= self._user_tools.keys()
        return tuple(schema for name, schema in self._user_tools.items() if known and name in names)

    @abstractmethod
    def start(self, task: Any) -> Start: ...

    def watch(self, world: World) -> Callable[[], Iterable[Edit]]:
        """Of a fresh world. The function tells what has changed in it since."""
        assert world.tables
        return world.tables.edits

    @cached_property
    def _module(self) -> Any:
        return self.package.module(f"domains.{self.name}.environment")

    @cached_property
    def _model(self) -> Any:
        """An environment as upstream builds it. No tool ever runs on this one."""
        return self._module.get_environment()

    @cached_property
    def _agent_tools(self) -> Schemas:
        return tuple(tool.openai_schema for tool in self._model.get_tools())

    @cached_property
    def _user_tools(self) -> dict[str, Mapping[str, Any]]:
        tools = self._model.get_user_tools() if self._model.user_tools else ()
        return {tool.name: tool.openai_schema for tool in tools}

    def _policy(self, task: Any) -> str:
        return str(self._model.policy)

    def _read_tasks(self) -> Iterable[msgspec.Raw]:
        return msgspec.json.decode((self.folder / "tasks.json").read_bytes(), type=list[msgspec.Raw])

    def _read_splits(self) -> dict[str, list[str]]:
        return msgspec.json.decode((self.folder / "split_tasks.json").read_bytes(), type=dict[str, list[str]])

    def _environment(self, tools: Any, user_tools: Any = None) -> Any:
        environment = object.__new__(type(self._model))
        vars(environment).update(vars(self._model), tools=tools, user_tools=user_tools)
        return environment


class Shop(Domain):
    """Airline and retail, whose tasks all start from the same state."""

    def start(self, task: Any) -> Start:
        return self._world

    def _world(self, seed: int) -> World:
        tables = Tables(vars(self._model.tools.db))
        tools = type(self._model.tools)(SimpleNamespace(**tables.rows))
        return World(self.package, self._environment(tools), tables, seed)


class Telecom(Domain):
    """Its two databases are small enough to copy whole."""

    def start(self, task: Any) -> Start:
        world = self._world(self._seed_state, "start")
        token = next_uuid.set(world.new_uuid)
        try:
            world.environment.set_state(None, task.initial_state.initialization_actions, [])
        finally:
            next_uuid.reset(token)
        state = _pickled(world.environment)
        return lambda seed: self._world(state, seed)

    def watch(self, world: World) -> Callable[[], Iterable[Edit]]:
        before = _telecom_tables(world.environment)
        return lambda: _telecom_edits(before, _telecom_tables(world.environment))

    @cached_property
    def _seed_state(self) -> bytes:
        return _pickled(self._model)

    def _world(self, state: bytes, seed: int | str) -> World:
        db, user_db = pickle.loads(state)
        environment = self._environment(type(self._model.tools)(db), type(self._model.user_tools)(user_db))
        return World(self.package, environment, None, seed)


def _pickled(environment: Any) -> bytes:
    return pickle.dumps((environment.tools.db, environment.user_tools.db))


def _telecom_tables(environment: Any) -> dict[str, Table]:
    """The first field of a row is its id."""
    tables = environment.tools.db.model_dump(warnings=False)
    keyed = {name: {next(iter(row.values())): row for row in rows} for name, rows in tables.items()}
    return keyed | {"user": environment.user_tools.db.model_dump(warnings=False)}


def _telecom_edits(before: dict[str, Table], after: dict[str, Table]) -> Iterator[Edit]:
    for name, rows in after.items():
        yield from (
            (name, key, before[name].get(key), row) for key, row in rows.items() if row != before[name].get(key)
        )


class Banking(Domain):
    def __init__(self, checkout: Path, name: str, retrieval: str) -> None:
        super().__init__(checkout, name)
        self.retrieval = retrieval

    def start(self, task: Any) -> Start:
        data = task.initial_state and task.initial_state.initialization_data
        shared = {name: table.data for name, table in vars(self._model.tools.db).items()}
        shared = _merged(shared, {name: table["data"] for name, table in ((data and data.agent_data) or {}).items()})
        # Of the tools that only read, upstream logs the calls of those that the task's own actions use.
        actions = (
            action for action in task.evaluation_criteria.actions if action.name == "call_discoverable_agent_tool"
        )
        logged = {action.arguments.get("agent_tool_name") for action in actions}
        return lambda seed: self._world(shared, logged, seed)

    def _world(self, shared: dict[str, Table], logged: set[str], seed: int) -> World:
        tables = Tables(shared, written_in_scans="debit_cards")
        db = SimpleNamespace(**{name: SimpleNamespace(data=rows, notes="") for name, rows in tables.rows.items()})
        tools = copy(self._model.tools)  # with its search indexes
        self.package.module(f"domains.{self.name}.tools").KnowledgeTools.__init__(tools, db)
        tools.set_read_log_allowlist(logged)
        return World(self.package, self._environment(tools, type(self._model.user_tools)(db)), tables, seed)

    @cached_property
    def _documents(self) -> Any:
        """By name. Upstream takes the file system's order, which decides ties and differs between machines."""
        documents = (msgspec.json.decode(path.read_bytes()) for path in self._files("documents"))
        return self._module.KnowledgeBase(documents={document["id"]: document for document in documents})

    @cached_property
    def _variant(self) -> Any:
        return self._module.resolve_variant(self.retrieval)

    @cached_property
    def _model(self) -> Any:
        for registering in ("document_preprocessors.bm25_indexer", "retrievers"):
            self.package.module(f"knowledge.{registering}")
        module, db = self._module, self._module.get_db()
        tools = module.build_tools(self._variant, db, self._documents)
        return module.Environment(self.name, "", tools, module.KnowledgeUserTools(db))

    def _policy(self, task: Any) -> str:
        return str(self._module.build_policy(self._variant, self._documents, task))

    def _read_tasks(self) -> Iterable[msgspec.Raw]:
        return (msgspec.Raw(path.read_bytes().replace(b"\r\n", b"\n")) for path in self._files("tasks"))

    def _read_splits(self) -> dict[str, list[str]]:
        return {"base": list(self.records)}

    def _files(self, folder: str) -> list[Path]:
        return files_under(self.checkout, f"{DOMAINS}/{self.name}/{folder}")


def _merged(old: Any, new: Any) -> Any:
    """`new` laid over `old` at every depth, sharing what it leaves alone."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _merged(old.get(key), value) for key, value in new.items()}


def load_domain(checkout: Path, name: str, retrieval: str) -> Domain:
    return _loaded(checkout, name, retrieval if name == "banking_knowledge" else None)


@cache
def _loaded(checkout: Path, name: str, retrieval: str | None) -> Domain:
    return Banking(checkout, name, retrieval) if retrieval else (Telecom if name == "telecom" else Shop)(checkout, name)
