"""Tasks for an MCP server, from YAML or JSON Lines."""

from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import orjson
from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field

from rollmill_envs.blocking.scope import Scope
from rollmill_envs.checks import check
from rollmill_envs.errors import ImageError, InputError
from rollmill_envs.grading.judge import Judge
from rollmill_envs.grading.rubric import Rubric
from rollmill_envs.hints import did_you_mean, refuse_duplicates
from rollmill_envs.images import Content, Image
from rollmill_envs.protocol import Call
from rollmill_envs.state.values import MISSING
from rollmill_envs.task import Task, as_tuple
from rollmill_tasks.options import absolute
from rollmill_tasks.origin import KeyPath, Origin
from rollmill_tasks.user_code import import_file, scope_of
from rollmill_tasks.yaml_file import TEXT_KEYS, read_bytes, read_located

_Texts = Annotated[list[str], BeforeValidator(as_tuple)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class _Step(_Strict):
    tool: str
    arguments: dict[str, Any] = Field(default={}, validation_alias=AliasChoices("arguments", "parameters"))


class _Golden(BaseModel):
    tool_interactions: list[_Step] = []


class Entry(_Strict):
    id: str
    prompt: str | None = None
    images: _Texts = []
    user: str | None = None
    system: str | None = None
    init: dict[str, Any] = {}
    solution: list[_Step] | None = None
    match_solution: bool = True
    unordered: _Texts = []
    ignore: _Texts = []
    expect: dict[str, Any] = {}
    says: _Texts = []
    rubrics: _Texts = []
    grade: str | None = None
    answer: str | None = None
    domain: str | None = None
    group: str | None = None
    metadata: dict[str, Any] | None = None


@dataclass(frozen=True)
class McpTask:
    entry: Entry
    task: Task
    rubric: Rubric
    golden: bool
    """The server knows the right final state, from ThinkingBox's `golden_test_case`."""


def read_tasks(path: Path, graders: Path | None) -> dict[str, McpTask]:
    module = import_file(graders) if graders else None
    functions, scope = (vars(module), scope_of(module)) if module else ({}, Scope())
    tasks = []
    for data, origin, at in _json_lines(path) if path.suffix.lower() == ".jsonl" else _yaml_items(path):
        entry = origin.validate(Entry, data, at)
        golden = entry.init.get("golden_test_case")
        steps = (
            origin.validate(_Golden, golden, (*at, "init", "golden_test_case")).tool_interactions if golden else None
        )
        with origin.blame(at):
            tasks.append(_task(entry, path.parent, steps, functions, scope))
    if not tasks:
        raise InputError(f"{path}: has no tasks.")
    refuse_duplicates((task.entry.id for task in tasks), f"{path}: the task id")
    return {task.entry.id: task for task in tasks}


def _yaml_items(path: Path) -> Iterator[tuple[Any, Origin, KeyPath]]:
    data, origin = read_located(path, TEXT_KEYS - {"name"} | {"says", "prompt", "answer"})
    if not isinstance(data, list):
        raise InputError(f"{path}: should be a list of tasks, each starting with `- id:`.")
    return ((item, origin, (index,)) for index, item in enumerate(data))


def _json_lines(path: Path) -> Iterator[tuple[Any, Origin, KeyPath]]:
    for number, line in enumerate(read_bytes(path).removeprefix(BOM_UTF8).splitlines(), 1):
        if line.strip():
            try:
                yield orjson.loads(line), Origin(f"{path}:{number}"), ()
            except orjson.JSONDecodeError as error:
                raise InputError(f"{path}:{number}: {error.msg}. Put one JSON object on each line, in UTF-8.") from None


def _task(
    entry: Entry, folder: Path, golden: list[_Step] | None, functions: dict[str, Callable[..., Any]], scope: Scope
) -> McpTask:
    if entry.grade and entry.grade not in functions:
        hint = did_you_mean(entry.grade, functions) or " Set the suite's `graders` to the Python file that has it."
        raise InputError(f"there is no grade function {entry.grade!r}.{hint}")
    steps = golden if entry.solution is None else entry.solution
    checks = [check(path, partial(_has_value, path=path, wanted=value)) for path, value in entry.expect.items()]
    questions = [*entry.rubrics, *map(str, as_tuple(entry.init.get("rubrics_yesno") or ()))]
    checks += [check(question, partial(_judged, question=question)) for question in questions]
    shared = {"id", "user", "system", "unordered", "ignore", "says", "answer", "domain", "group", "metadata"}
    task = Task(
        **entry.model_dump(include=shared),
        prompt=_prompt(entry, folder),
        solution=None if steps is None else [Call(step.tool, step.arguments) for step in steps],
        match_solution=entry.match_solution and entry.solution is not None,
        checks=checks,
        grade=functions[entry.grade] if entry.grade else None,
    )
    task.validate()
    rubric = Rubric(task, scope)
    if golden is None:
        rubric.refuse_if_empty()
    return McpTask(entry, task, rubric, golden is not None)


def _prompt(entry: Entry, folder: Path) -> Content | None:
    try:
        images = [Image(absolute(Path(name), folder)) for name in entry.images]
    except ImageError as error:
        raise InputError(str(error)) from None
    return [*filter(None, [entry.prompt]), *images] if images else entry.prompt


def _has_value(value: Any, *, path: str, wanted: Any) -> tuple[bool, str]:
    value = _at(value, path.split("."))
    if value is MISSING:
        return False, "It does not exist."
    return value == wanted and isinstance(value, bool) == isinstance(wanted, bool), f"It is {value!r}."


def _at(value: Any, parts: list[str]) -> Any:
    """A key may hold dots of its own, as an email address or a file's name does."""
    if not parts:
        return value
    if isinstance(value, list):
        value = {str(index): item for index, item in enumerate(value)}
    for end in range(1, len(parts) + 1) if isinstance(value, dict) else ():
        key = ".".join(parts[:end])
        if key in value and (found := _at(value[key], parts[end:])) is not MISSING:
            return found
    return MISSING


async def _judged(judge: Judge, *, question: str) -> bool:
    return await judge.ask(question)
