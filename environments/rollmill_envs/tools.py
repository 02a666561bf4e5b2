"""Tools: a schema for the model and a function for the snapshot."""

import inspect
import math
import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import Any

from rollmill_envs.arguments import Arguments
from rollmill_envs.errors import InputError
from rollmill_envs.signatures import innermost, is_async, name_of
from rollmill_envs.state.snapshot import Snapshot

_VALID_NAME = re.compile(r"[\w./:-]{1,128}")


@dataclass(frozen=True, eq=False)
class Tool:
    """A tool with a ready JSON schema. `run(db, arguments)` gets the arguments unchecked, and may be async.

    A synchronous tool runs one call at a time on the thread that imported the suite, unless it is `parallel`.
    """

    name: str
    description: str
    parameters: Mapping[str, Any]
    run: Callable[..., Any]
    _arguments: Arguments | None = field(default=None, repr=False)
    parallel: bool = field(default=False, kw_only=True)
    rpm: float | None = field(default=None, kw_only=True)
    """The most calls a minute, in the whole run."""

    def __post_init__(self) -> None:
        _check_name(self.name)
        if self.rpm is not None and not (type(self.rpm) in (int, float) and 0 < self.rpm < math.inf):
            raise InputError(f"The rpm of the tool {self.name} must be a number above 0, not {self.rpm!r}.")

    @classmethod
    def from_function(
        cls,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        description: str | None = None,
        parallel: bool = False,
        rpm: float | None = None,
    ) -> "Tool":
        """Take the schema from the signature after `db` and from the docstring, and validate arguments against it."""
        import docstring_parser

        doc = docstring_parser.parse(inspect.getdoc(innermost(function)) or "")
        notes = {parameter.arg_name: parameter.description for parameter in doc.params}
        arguments = Arguments(function, notes)
        if description is None:
            description = (doc.description or "").strip()
        name = name or name_of(function)
        return cls(name, description, arguments.schema, function, arguments, parallel=parallel, rpm=rpm)

    @cached_property
    def schema(self) -> dict[str, Any]:
        return function_schema(self.name, self.description, self.parameters)

    @property
    def identity(self) -> dict[str, Any]:
        """The schema as it was declared."""
        if self._arguments is None:
            return self.schema
        return function_schema(self.name, self.description, self._arguments.declared)

    @property
    def validates(self) -> bool:
        """Its arguments are checked before it runs."""
        return self._arguments is not None

    @cached_property
    def is_async(self) -> bool:
        return is_async(self.run)

    def bind(self, db: Snapshot | None, arguments: dict[str, Any]) -> Callable[[], Any]:
        """The call, ready to run. Raises pydantic's ValidationError."""
        if self._arguments is None:
            return partial(self.run, db, arguments)
        return partial(self.run, db, **self._arguments.validate(arguments))


def function_schema(name: str, description: str, parameters: Mapping[str, Any]) -> dict[str, Any]:
    _check_name(name)
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def _check_name(name: str) -> None:
    if not _VALID_NAME.fullmatch(name):
        raise InputError(
            f"The tool name {name!r} is not one that models accept: up to 128 letters, digits and _ - . / : "
            "Rename the function, or leave the tool out."
        )


_from_function = lru_cache(maxsize=1024)(Tool.from_function)


def as_tool(tool: Tool | Callable[..., Any]) -> Tool:
    if isinstance(tool, Tool):
        return tool
    if not callable(tool):
        raise InputError(f"{tool!r} is not a tool. Give a list of functions or Tool objects.")
    return _from_function(tool) if isinstance(tool, Hashable) else Tool.from_function(tool)
