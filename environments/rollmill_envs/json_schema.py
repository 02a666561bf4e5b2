"""JSON schemas as models read them, and arguments as models write them."""

import ast
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

Schema = Mapping[str, Any]

_DEFS = "#/$defs/"
_TYPES = {
    type(None): ("null",), bool: ("boolean",), int: ("integer", "number"), float: ("number",), str: ("string",),
    list: ("array",), dict: ("object",),
}  # fmt: skip
_NOTHING = (None, "", "null", "None")
"""What models write for an argument that they mean to leave out."""


def inlined(schema: Schema) -> dict[str, Any]:
    """With each `$ref` written out, since models and servers take a bare one for text. A recursive one stays."""
    definitions = schema.get("$defs", {})
    recursive: list[str] = []

    def expand(node: Any, within: tuple[str, ...]) -> Any:
        if isinstance(node, list):
            return [expand(item, within) for item in node]
        if not isinstance(node, dict):
            return node
        # A discriminator names definitions, and its branches say the same by `const`.
        node = {
            key: expand(item, within) for key, item in node.items() if key != "discriminator" or "oneOf" not in node
        }
        if (name := str(node.get("$ref")).removeprefix(_DEFS)) not in definitions:
            return node
        if name in within:
            recursive.extend({name} - set(recursive))
            return {key: item for key, item in definitions[name].items() if key == "type"} | node
        del node["$ref"]
        return expand(definitions[name], (*within, name)) | node

    whole: dict[str, Any] = expand({key: item for key, item in schema.items() if key != "$defs"}, ())
    for name in recursive:  # It grows as definitions name others.
        whole.setdefault("$defs", {})[name] = expand(definitions[name], (name,))
    return whole


def as_meant(value: Any, schema: Schema, root: Schema | None = None) -> Any:
    """`value`, read as the schema wants it wherever it has the wrong type and only one meaning. The rest is kept."""
    root = root or schema
    branches = list(_branches(schema, root))
    fitting = [branch for branch in branches if _fits(value, branch)]
    if not fitting:
        # A number for a time is a count of seconds, which its text is not.
        targets = [branch for branch in branches if isinstance(value, str) or "format" not in branch]
        for other in _readings(value):
            if fitting := [branch for branch in targets if _fits(other, branch)]:
                value = other
                break
        else:
            return json.dumps(value) if isinstance(value, bool) else value  # Or pydantic would take true for 1.
    options: list[Any]
    if isinstance(value, dict):
        options = [_members(value, branch, root) for branch in fitting if len(fitting) == 1 or _is_for(value, branch)]
    elif isinstance(value, list):
        options = [_items(value, branch, root) for branch in fitting]
    else:
        return value
    return options[0] if options and (len(options) == 1 or value not in options) else value


def _members(value: dict[str, Any], schema: Schema, root: Schema) -> dict[str, Any]:
    properties, others = schema.get("properties", {}), schema.get("additionalProperties")
    members = {}
    for name, item in value.items():
        wanted = properties.get(name, others if isinstance(others, dict) else {})
        meant = as_meant(item, wanted, root)
        is_optional = name in properties and name not in schema.get("required", ())
        if not (is_optional and meant in _NOTHING and not any(_fits(meant, one) for one in _branches(wanted, root))):
            members[name] = meant
    return members


def _items(value: list[Any], schema: Schema, root: Schema) -> list[Any]:
    first = schema.get("prefixItems", ())
    return [
        as_meant(item, first[at] if at < len(first) else schema.get("items", {}), root) for at, item in enumerate(value)
    ]


def _branches(schema: Schema, root: Schema) -> Iterator[Schema]:
    if "$ref" in schema:
        schema = root.get("$defs", {}).get(schema["$ref"].removeprefix(_DEFS), {})
    if options := schema.get("anyOf") or schema.get("oneOf"):
        for option in options:
            yield from _branches(option, root)
    else:
        yield schema


def _fits(value: Any, schema: Schema) -> bool:
    """Whether it is the right kind of value, whatever is inside it."""
    if (choices := [schema["const"]] if "const" in schema else schema.get("enum")) is not None:
        return any(value == choice and type(value) is type(choice) for choice in choices)
    if value in _NOTHING and "format" in schema:
        return False
    wanted = schema.get("type")
    return wanted is None or any(name == wanted or name in [*wanted] for name in _TYPES.get(type(value), ()))


def _is_for(value: dict[str, Any], branch: Schema) -> bool:
    """Whether an object may be meant for this branch of a union."""
    tags = {name: field["const"] for name, field in branch.get("properties", {}).items() if "const" in field}
    return value.keys() >= set(branch.get("required", ())) and all(value.get(n, tag) == tag for n, tag in tags.items())


def _readings(value: Any) -> Iterator[Any]:
    """What else it may stand for. Some servers send every argument as text, and others parse all that they can."""
    if isinstance(value, str):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                parsed = json.loads(json.dumps(parse(value.strip())))
                yield parsed
                yield from () if isinstance(parsed, str) else _readings(parsed)
                return
    elif isinstance(value, int | float):
        if isinstance(value, float) and value.is_integer():
            yield int(value)
        elif type(value) is int and abs(value) < 2**53:
            yield float(value)
        yield json.dumps(value)
        if value in (0, 1):
            yield bool(value)
