"""Reading upstream's test lists, test files, scenarios and agent. Test files are parsed, never run."""

import ast
import re
import textwrap
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml
from msgspec import Struct

from rollmill_envs.errors import InputError
from rollmill_envs.hints import did_you_mean, refuse_duplicates
from rollmill_tasks.yaml_file import read_bytes, read_yaml

RELEASE = "thinkingbox-bench-v1.0"
RELEASE_LIST = Path("releases/thinkingbox_bench_v1/testlist_thinkingbox_bench_v1.yaml")
UNSUPPORTED = f"Check out the tag {RELEASE}, or run scenarios of your own with the `mcp` suite."

_STATE_TEST = ["validate_database(x)"]
_JUDGED_TEST = [*_STATE_TEST, "validate_rubrics_yesno(x, judge)"]
_UNSUPPORTED_KEY = re.compile(r"^(scenario|history|bot_instructions|format_query|max_agent_sim_turns):", re.MULTILINE)

_T = TypeVar("_T")


class ToolDefinition(Struct):
    name: str
    description: str
    input_schema: dict[str, Any]
    is_end_turn: bool = False


class Agent(Struct):
    system_instructions: str
    builtin_tools: list[ToolDefinition] = []


class Source(Struct):
    name: str
    snippets: list[str]


class Interaction(Struct):
    tool: str
    parameters: dict[str, Any] = {}


class Golden(Struct):
    tool_interactions: list[Interaction] = []


class World(Struct):
    """A scenario's half of a server's settings. The benchmark leaves the rest to its tasks."""

    sources: list[Source] = []
    data_patch: None = None
    golden_test_case: None = None
    rubrics_yesno: None = None


class AllowedTool(Struct, forbid_unknown_fields=True):
    name: str


class Scenario(Struct):
    world_state: dict[str, World]
    tools: list[AllowedTool]
    bot_instructions: str | None = None


class Start(Struct):
    """A task's half."""

    sources: None = None
    data_patch: dict[str, Any] | None = None
    golden_test_case: Golden | None = None
    rubrics_yesno: list[str] | None = None

    @property
    def golden_calls(self) -> list[Interaction]:
        return self.golden_test_case.tool_interactions if self.golden_test_case else []


class Settings(Struct):
    query: str
    init: dict[str, Start]
    user_context: str | None = None
    max_user_sim_turns: int = 10


@dataclass(frozen=True, eq=False)
class Case:
    """One test function. Its YAML is most of the file, so it is read only when the task is used."""

    id: str
    scenario: str
    judged: bool
    source: str

    @cached_property
    def settings(self) -> Settings:
        return _parse(self.source, Settings, self.id)


def read_agent(checkout: Path) -> Agent:
    path = checkout / "dataset/agent/think.yaml"
    return _parse(read_bytes(path), Agent, str(path))


def read_scenario(checkout: Path, name: str) -> Scenario:
    path = checkout / "dataset/scenario" / f"{name}.yaml"
    scenario = _parse(read_bytes(path), Scenario, str(path))
    if list(scenario.world_state) != [name]:
        raise InputError(f"{path}: does not use exactly one server, of its own name. {UNSUPPORTED}")
    return scenario


def read_cases(checkout: Path, test_list: Path) -> list[Case]:
    ids = read_yaml(test_list)
    if not (isinstance(ids, list) and ids and all(isinstance(each, str) and ":" in each for each in ids)):
        raise InputError(f"{test_list}: is not a test list. Write one `- file.py:function` on each line.")
    refuse_duplicates(ids, f"{test_list}: the test")
    paths = {path.name: path for path in sorted((checkout / "dataset/test_case").rglob("*.py"))}
    files: dict[str, _TestFile] = {}
    cases = []
    for task_id in ids:
        name, _, function = task_id.partition(":")
        if name not in files:
            files[name] = _TestFile(_look_up(paths, name, f"{test_list}: the checkout has no test file"))
        file = files[name]
        cases.append(file.case(task_id, _look_up(file.functions, function, f"{test_list}: {name} has no test")))
    return cases


def parse_python(path: Path) -> ast.Module:
    try:
        return ast.parse(read_bytes(path))
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{path}: is not valid Python: {error}. {UNSUPPORTED}") from None


class _Header(Struct, forbid_unknown_fields=True):
    scenario: str
    tags: Any = None


class _TestFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        body = parse_python(path).body
        self._scenario = _parse("\n".join(filter(None, map(_yaml_of, body))), _Header, str(path)).scenario
        self.functions = {node.name: node for node in body if isinstance(node, ast.FunctionDef)}

    def case(self, task_id: str, function: ast.FunctionDef) -> Case:
        place = f"{self._path}:{function.lineno}: {function.name}"
        source, test = _yaml_of(function.body[0]), [ast.unparse(statement) for statement in function.body[1:]]
        if source is None or test not in (_STATE_TEST, _JUDGED_TEST):
            raise InputError(f"{place} is not graded by its final state and yes/no rubrics alone. {UNSUPPORTED}")
        if key := _UNSUPPORTED_KEY.search(source):
            raise InputError(f"{place} sets `{key[1]}`, which the benchmark's tasks do not. {UNSUPPORTED}")
        return Case(task_id, self._scenario, test == _JUDGED_TEST, source)


def _yaml_of(statement: ast.stmt) -> str | None:
    match statement:
        case ast.Expr(ast.Constant(str(text))) if text.startswith("!"):
            return textwrap.dedent(text[1:])
    return None


def _parse(source: str | bytes, shape: type[_T], place: str) -> _T:
    # These files are written for PyYAML's own rules, and reach upstream's servers as JSON.
    try:
        return msgspec.convert(msgspec.to_builtins(yaml.load(source, yaml.CSafeLoader), str_keys=True), shape)
    except (yaml.YAMLError, msgspec.ValidationError) as error:
        raise InputError(f"{place}: {error}. {UNSUPPORTED}") from None


def _look_up(known: dict[str, _T], name: str, complaint: str) -> _T:
    if name not in known:
        raise InputError(f"{complaint} {name!r}.{did_you_mean(name, known)}")
    return known[name]
