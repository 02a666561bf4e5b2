"""Registers tools, and turns what they return or raise into observations."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from rollmill_envs.protocol import Observation

Row = dict[str, Any]
Tables = Mapping[str, Any]
"""One trial's tables by name. Those that no tool writes are shared between trials."""
Function = TypeVar("Function", bound=Callable[..., Any])

TRANSFER = "transfer_to_human_agents"


class Reply(Exception):
    """Ends a tool with one of its fixed texts, whose wording is in the data folder."""

    def __init__(self, name: str, /, **placeholders: Any) -> None:
        self.name = name
        self.placeholders = placeholders


class Toolbox:
    def __init__(self, inherited: "Toolbox | None" = None) -> None:
        self._functions: dict[str, Callable[..., Any]] = dict(inherited._functions) if inherited else {}
        self.reply_names: dict[str, tuple[str, ...]] = dict(inherited.reply_names) if inherited else {}

    def add(self, *reply_names: str) -> Callable[[Function], Function]:
        """Register a tool, naming its fixed texts in the order of `messages.json`."""

        def register(function: Function) -> Function:
            name = function.__name__
            # Python quotes this name for a missing or extra argument, and the model reads that message.
            function.__qualname__ = name.title().replace("_", "") + ".invoke"
            self._functions[name] = function
            self.reply_names[name] = reply_names
            return function

        return register

    def run(
        self, name: str, arguments: Mapping[str, Any], tables: Tables, texts: Mapping[str, Sequence[str]]
    ) -> Observation:
        function = self._functions.get(name)
        if function is None:
            return Observation(f"Unknown action {name}", error=True)
        try:
            try:
                result = function(data=tables, **arguments)
            except Reply as reply:
                result = texts[name][self.reply_names[name].index(reply.name)].format_map(reply.placeholders)
            if result is None:
                return Observation("Error: the tool gave no result.", error=True, stop="tool_crash")
            text = result if isinstance(result, str) else json.dumps(result)
        except Exception as error:
            text = f"Error: {error}"
        return Observation(text, error=text.startswith("Error: "), stop="transfer" if name == TRANSFER else None)


def find(table: Mapping[str, Row], key: str, missing: str, /, **placeholders: Any) -> Row:
    """The row under `key`, or the reply named `missing`."""
    if key not in table:
        raise Reply(missing, **placeholders)
    return table[key]
