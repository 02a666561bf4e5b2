"""Tools: a schema for the model and a function for the snapshot."""

import inspect
import json
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, MappingView
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import Annotated, Any, get_args

import orjson

from rollmill_envs.errors import InputError
from rollmill_envs.signatures import innermost, is_async, name_of, named_parameters
from rollmill_envs.state.diff import as_data
from rollmill_envs.state.overlay import Table
from rollmill_envs.state.snapshot import Snapshot
from rollmill_envs.state.values import FlatView

_VALID_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


@dataclass(frozen=True, eq=False)
class Tool:
    """A tool with a ready JSON schema. `run(db, arguments)` gets the arguments unchecked, and may be async.

    A synchronous tool runs one call at a time on the thread that imported the suite, unless it is `parallel`.
    """

    name: str
    description: str
    parameters: Mapping[str, Any]
    run: Callable[..., Any]
    _validator: Any = field(default=None, repr=False)
    parallel: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        _check_name(self.name)

    @classmethod
    def from_function(
        cls,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        description: str | None = None,
        parallel: bool = False,
    ) -> "Tool":
        """Take the schema from the signature after `db` and from the docstring, and validate arguments against it."""
        import docstring_parser

        doc = docstring_parser.parse(inspect.getdoc(innermost(function)) or "")
        notes = {parameter.arg_name: parameter.description for parameter in doc.params}
        parameters, validator = _arguments_model(function, notes)
        if description is None:
            description = (doc.description or "").strip()
        return cls(name or name_of(function), description, parameters, function, validator, parallel=parallel)

    @cached_property
    def schema(self) -> dict[str, Any]:
        return function_schema(self.name, self.description, self.parameters)

    @cached_property
    def is_async(self) -> bool:
        return is_async(self.run)

    def bind(self, db: Snapshot | None, arguments: dict[str, Any]) -> Callable[[], Any]:
        """The call, ready to run. Raises pydantic's ValidationError."""
        if self._validator is None:
            return partial(self.run, db, arguments)
        return partial(self.run, db, **self._validator.validate_python(arguments))


def function_schema(name: str, description: str, parameters: Mapping[str, Any]) -> dict[str, Any]:
    _check_name(name)
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def _check_name(name: str) -> None:
    if not _VALID_NAME.fullmatch(name):
        raise InputError(
            f"The tool name {name!r} is not one that models accept: up to 64 letters, digits, _ and -. "
            "Rename the function, or leave the tool out."
        )


_from_function = lru_cache(maxsize=1024)(Tool.from_function)


def as_tool(tool: Tool | Callable[..., Any]) -> Tool:
    if isinstance(tool, Tool):
        return tool
    if not callable(tool):
        raise InputError(f"{tool!r} is not a tool. Give a list of functions or Tool objects.")
    return _from_function(tool) if isinstance(tool, Hashable) else Tool.from_function(tool)


def result_text(result: Any) -> str:
    """A string as it is, and anything else as JSON."""
    if isinstance(result, str):
        return result
    try:
        return orjson.dumps(result, _plain, orjson.OPT_NON_STR_KEYS | orjson.OPT_PASSTHROUGH_SUBCLASS).decode()
    except orjson.JSONEncodeError:
        # A model can bring about integers past 64 bits, which orjson refuses.
        return json.dumps(result, default=_plain, separators=(",", ":"))


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        if isinstance(value, FlatView):
            return dict(dict.items(value))
        return dict(value.shared_items() if isinstance(value, Table) else value)
    if isinstance(value, list | Iterator | MappingView):
        return list(value)  # type: ignore[arg-type]
    return as_data(value)


def _arguments_model(function: Callable[..., Any], notes: Mapping[str, str | None]) -> tuple[dict[str, Any], Any]:
    from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, with_config
    from pydantic.fields import FieldInfo
    from pydantic.json_schema import GenerateJsonSchema
    from typing_extensions import TypedDict

    class WithoutTitles(GenerateJsonSchema):
        def field_title_should_be_set(self, schema: Any) -> bool:
            return False

    signature = list(inspect.signature(function).parameters.values())
    _check_signature(name_of(function), signature)
    preset = function.keywords if isinstance(function, partial) else {}
    fields: dict[str, Any] = {}
    for name, parameter in named_parameters(function, skip=1).items():
        extras = [Field(description=notes[name])] if notes.get(name) else []
        if (default := parameter.default) is not parameter.empty:
            extras.append(default if isinstance(default, FieldInfo) else Field(default=_default(parameter)))
        if name not in preset:
            fields[name] = Annotated[parameter.annotation, *extras] if extras else parameter.annotation
    takes_any = signature[-1].kind is inspect.Parameter.VAR_KEYWORD
    config = ConfigDict(extra="allow" if takes_any else "forbid", allow_inf_nan=False)
    try:
        adapter: Any = TypeAdapter(with_config(config)(TypedDict("Arguments", fields)))  # type: ignore[operator]
        schema = adapter.json_schema(schema_generator=WithoutTitles)
    except PydanticUserError as error:
        raise InputError(
            f"The tool {name_of(function)} has a parameter that JSON cannot describe. Use plain types or pydantic "
            f"models. {error.message.partition('. ')[0]}."
        ) from None
    del schema["title"]
    return schema, adapter.validator


def _default(parameter: inspect.Parameter) -> Any:
    """With `amount: float = 0`, leaving it out must write the same value as passing 0."""
    types = (parameter.annotation, *get_args(parameter.annotation))
    as_float = type(parameter.default) is int and float in types and int not in types
    return float(parameter.default) if as_float else parameter.default


def _check_signature(name: str, parameters: list[inspect.Parameter]) -> None:
    first = parameters[0] if parameters else None
    argument_types = (str, int, float, bool, "str", "int", "float", "bool")
    if not first or first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD) or first.annotation in argument_types:
        raise InputError(f"The tool {name} must take the trial's state first: def {name}(db, ...).")
    if any(parameter.kind is parameter.POSITIONAL_ONLY for parameter in parameters[1:]):
        raise InputError(f"The tool {name} has positional-only parameters, but models pass arguments by name.")
