"""A tool's arguments. Its signature gives both the schema that the model sees and the validator of its calls."""

import inspect
import json
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Annotated, Any, get_args

from pydantic_core import ValidationError

from rollmill_envs.errors import InputError
from rollmill_envs.json_schema import as_meant, inlined
from rollmill_envs.signatures import name_of, named_parameters


class Arguments:
    """The parameters of `function` after the state. `notes` describes them by name."""

    __slots__ = ("_validator", "declared", "schema")

    def __init__(self, function: Callable[..., Any], notes: Mapping[str, str | None]) -> None:
        from pydantic import PydanticUserError, TypeAdapter

        plain, exact = _generators()
        try:
            adapter: Any = TypeAdapter(_typed_dict(function, notes))
            self.declared = adapter.json_schema(schema_generator=plain)
            """As pydantic writes it. A suite's identity digests this, so that it does not depend on how we offer it."""
            self.schema = inlined(adapter.json_schema(schema_generator=exact))
        except PydanticUserError as error:
            raise InputError(
                f"The tool {name_of(function)} has a parameter that JSON cannot describe. Use plain types or pydantic "
                f"models. {error.message.partition('. ')[0]}."
            ) from None
        del self.declared["title"], self.schema["title"]
        self._validator = adapter.validator

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Raises pydantic's ValidationError."""
        try:
            valid: dict[str, Any] = self._validator.validate_python(arguments, strict=True)  # Most calls, and quick.
        except ValidationError:
            # As JSON, which is what the schema describes: there even a strict date is a string, and a tuple an array.
            valid = self._validator.validate_json(json.dumps(as_meant(arguments, self.schema)))
        return valid


@cache
def _generators() -> tuple[Any, Any]:
    from pydantic.json_schema import GenerateJsonSchema

    class Plain(GenerateJsonSchema):
        def field_title_should_be_set(self, schema: Any) -> bool:
            return False

    class Exact(Plain):
        """Says what the validator enforces, where pydantic's own schema says more or less than that."""

        def dict_schema(self, schema: Any) -> dict[str, Any]:
            described = super().dict_schema(schema)
            keys = self.resolve_ref_schema(self.generate_inner(schema.get("keys_schema", {"type": "any"})))
            if pattern := {"integer": r"^-?\d+$", "number": r"^-?\d+(\.\d+)?$"}.get(str(keys.get("type"))):
                names = {"enum": list(map(str, keys["enum"]))} if "enum" in keys else {"pattern": pattern}
                described["propertyNames"] = names
            if "patternProperties" in described:
                described["additionalProperties"] = False
            return described

        def dataclass_schema(self, schema: Any) -> dict[str, Any]:
            return super().dataclass_schema(schema) | _without_extras(schema)

        def typed_dict_schema(self, schema: Any) -> dict[str, Any]:
            return super().typed_dict_schema(schema) | _without_extras(schema)

    return Plain, Exact


def _without_extras(schema: Any) -> dict[str, Any]:
    return {"additionalProperties": False} if schema.get("config", {}).get("extra_fields_behavior") == "forbid" else {}


def _typed_dict(function: Callable[..., Any], notes: Mapping[str, str | None]) -> Any:
    from pydantic import ConfigDict, Field, with_config
    from pydantic.fields import FieldInfo
    from typing_extensions import TypedDict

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
    return with_config(config)(TypedDict("Arguments", fields))  # type: ignore[operator]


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
