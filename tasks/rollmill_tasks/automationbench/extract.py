"""The child process that writes a copy's catalogue to stdout. It also finds what would fail later, in a paid trial."""

import json
import sys
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import msgspec
from agents.function_schema import function_schema

from rollmill_tasks.automationbench.catalogue import CAPPED_ZAPIER, Catalogue, TaskRow
from rollmill_tasks.automationbench.stand_ins import Chance
from rollmill_tasks.automationbench.upstream import Upstream


def extract(package: Path) -> Catalogue:
    upstream = Upstream(package, {})
    hide = upstream.package.module("tool_wrapper")._create_tool_wrapper
    functions = {toolset: upstream.tools(toolset, None) for toolset in ("api", "zapier", "limited_zapier")}
    functions[CAPPED_ZAPIER] = upstream.tools("zapier", 1)
    toolsets = {
        toolset: {name: _schema(name, hide(tool, ["world"])) for name, tool in tools.items()}
        for toolset, tools in functions.items()
    }
    apps = set(upstream.world_class.model_fields) - {"meta"}
    tasks, layout = {}, "1.0.5"
    for domain, load in upstream.package.module("domains").DOMAINS.items():
        for row in load():
            info = json.loads(row["info"])
            layout = "1.0.6" if "task_name" in info else layout
            name = info.get("task_name") or row["task"]
            if name in tasks:
                sys.exit(f"two tasks are named {name}")
            tasks[name] = task = _task(domain, row["prompt"], info, apps)
            if missing := [tool for tool in task.granted_tools if tool not in toolsets["limited_zapier"]]:
                sys.exit(f"task {name} needs the tool {missing[0]}, which is missing")
    return Catalogue(layout, tasks, toolsets)


def _schema(name: str, tool: Callable[..., Any]) -> dict[str, Any]:
    made = function_schema(tool)
    function = {"name": name, "description": made.description or "", "parameters": made.params_json_schema}
    return {"type": "function", "function": function}


def _task(domain: str, prompt: list[dict[str, Any]], info: dict[str, Any], apps: set[str]) -> TaskRow:
    state, assertions = _without_nulls(info.get("initial_state", {})), _without_nulls(info.get("assertions", []))
    granted = info.get("zapier_tools", [])
    named = _apps_named([*(assertion["type"] for assertion in assertions), *granted], apps)
    services = sorted(named | (apps & state.keys()))
    return TaskRow(domain, prompt, json.dumps(state), json.dumps(assertions), services, granted)


def _apps_named(names: Iterable[str], apps: set[str]) -> set[str]:
    """For each name, the longest app that it begins with: `linkedin_ads_create` is not `linkedin`'s."""
    longest = (max((app for app in apps if f"{name}_".startswith(f"{app}_")), key=len, default="") for name in names)
    return set(filter(None, longest))


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value if item is not None] if isinstance(value, list) else value


if __name__ == "__main__":
    with redirect_stdout(sys.stderr), Chance(0).in_effect():
        catalogue = extract(Path(sys.argv[1]))
    sys.stdout.buffer.write(msgspec.msgpack.encode(catalogue))
