"""Reads the data out of upstream's Python files by their syntax trees. Nothing in them is executed."""

import ast
import json
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from rollmill_tasks.tau_bench.data.layout import SPLITS, TABLES

Node = TypeVar("Node", bound=ast.AST)


def convert(sources: Mapping[str, bytes]) -> dict[str, bytes]:
    """Turn the pinned files, by their path upstream, into the data folder's files, by their path in it."""
    copied = {"LICENSE": sources["LICENSE"]}
    parsed: dict[str, Any] = {
        "prompts": _user_prompts(sources["tau_bench/envs/user.py"])
        | _agent_prompts(sources["tau_bench/agents/chat_react_agent.py"]),
        "airline/airports": _airports(sources["tau_bench/envs/airline/tools/list_all_airports.py"]),
    }
    for domain, tables in TABLES.items():
        home = f"tau_bench/envs/{domain}"
        copied[f"{domain}/wiki.md"] = sources[f"{home}/wiki.md"]
        for table in tables:
            copied[f"{domain}/{table}.json"] = sources[f"{home}/data/{table}.json"]
        for split in SPLITS[domain]:
            parsed[f"{domain}/tasks_{split}"] = _tasks(sources[f"{home}/tasks_{split}.py"])
        tools = [ast.parse(sources[path]) for path in sorted(sources) if path.startswith(f"{home}/tools/")]
        schemas = [ast.literal_eval(next(_returned(tool, "get_info"))) for tool in tools]
        parsed[f"{domain}/tools"] = schemas
        parsed[f"{domain}/messages"] = {
            schema["function"]["name"]: _returned_texts(tool, "invoke")
            for schema, tool in zip(schemas, tools, strict=True)
        }
    return copied | {f"{name}.json": json.dumps(value, indent=1).encode() for name, value in parsed.items()}


def _in_source_order(tree: ast.AST, kind: type[Node]) -> Iterator[Node]:
    for child in ast.iter_child_nodes(tree):
        if isinstance(child, kind):
            yield child
        yield from _in_source_order(child, kind)


def _definition(tree: ast.AST, name: str) -> ast.AST:
    return next(n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef | ast.ClassDef) and n.name == name)


def _returned(tree: ast.AST, function: str) -> Iterator[ast.expr]:
    return (node.value for node in _in_source_order(_definition(tree, function), ast.Return) if node.value)


def _assigned(tree: ast.AST, name: str) -> ast.expr:
    return next(node.value for node in _in_source_order(tree, ast.Assign) if ast.unparse(node.targets[0]) == name)


def _returned_texts(tree: ast.AST, function: str) -> list[str]:
    return [_template(value) for value in _returned(tree, function) if isinstance(value, ast.Constant | ast.JoinedStr)]


def _template(node: ast.expr) -> str:
    """A string or f-string as text with `{name}` placeholders."""
    match node:
        case ast.JoinedStr(parts):
            return "".join(map(_template, parts))
        case ast.FormattedValue(ast.Name("e")):
            return "{exception}"
        case ast.FormattedValue(ast.Name(name) | ast.Subscript(slice=ast.Constant(str(name)))):
            return f"{{{name}}}"
        case ast.FormattedValue(ast.Call(ast.Name("sum"))):
            return "{paid}"
    return str(ast.literal_eval(node))


def _record(node: ast.expr) -> Any:
    """A literal, in which a keyword-only call such as `Task(...)` stands for a dict."""
    match node:
        case ast.Call(keywords=keywords):
            return {keyword.arg: _record(keyword.value) for keyword in keywords}
        case ast.List(items):
            return [_record(item) for item in items]
    return ast.literal_eval(node)


def _tasks(source: bytes) -> list[dict[str, Any]]:
    tasks = _record(next(_in_source_order(ast.parse(source), ast.Assign)).value)
    fields = ("annotator", "user_id", "instruction", "actions", "outputs")
    return [{"index": index} | {field: task[field] for field in fields} for index, task in enumerate(tasks)]


def _airports(source: bytes) -> dict[str, str]:
    tree = ast.parse(source)
    return dict(zip(_record(_assigned(tree, "airports")), _record(_assigned(tree, "cities")), strict=True))


def _user_prompts(source: bytes) -> dict[str, str]:
    tree = ast.parse(source)
    plain, react = _definition(tree, "LLMUserSimulationEnv"), _definition(tree, "ReactUserSimulationEnv")
    *_, greeting = _in_source_order(_definition(plain, "reset"), ast.Dict)
    return {
        "greeting": _record(greeting)["content"],
        "user_llm": _returned_texts(plain, "build_system_prompt")[0],
        "user_react": _returned_texts(react, "build_system_prompt")[0],
        "user_verify": _template(_assigned(_definition(tree, "verify"), "prompt")),
        "user_reflect": _template(_assigned(_definition(tree, "reflect"), "prompt")),
    }


def _agent_prompts(source: bytes) -> dict[str, str]:
    tree = ast.parse(source)
    return {f"agent_{name}": _template(_assigned(tree, f"{name.upper()}_INSTRUCTION")) for name in ("react", "act")}
