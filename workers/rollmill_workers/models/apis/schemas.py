"""Rewrites a tool's JSON schema for a provider. A constraint that it cannot take moves into the description."""

import json
import re
import warnings
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

from rollmill_envs.json_schema import inlined
from rollmill_workers.models.providers import SchemaRule

Schema = dict[str, Any]

_UNIONS = ("allOf", "anyOf", "oneOf")
_NAMED = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_NESTED = (*_UNIONS, "items", "prefixItems", "additionalProperties", "contains", "not", "if", "then", "else")
_OPENAPI = frozenset({
    "type", "description", "nullable", "enum", "default", "properties", "required", "items", "anyOf", "pattern",
    "minimum", "maximum", "minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties",
})  # fmt: skip
_FREE_FORM = {"type": "object", "additionalProperties": True}
_NO_CONSTRAINT = ("$schema", "$id", "$comment", "$defs", "definitions", "title", "discriminator")


def adapted(schema: Schema, rules: Collection[SchemaRule]) -> Schema:
    """May change `schema` itself."""
    if "inline_refs" in rules:
        schema = inlined(_with_defs_only(schema))
    if "plain_root" in rules:
        schema = _plain_root(schema)
    if "openapi_subset" in rules:
        return _openapi(schema, schema, ())
    if "properties_and_items" in rules:
        visit(schema, partial(_add_properties_and_items, set()))
    if "python_patterns" in rules:
        visit(schema, _describe_foreign_pattern)
    return schema


def visit(schema: Any, change: Callable[[Schema], None]) -> None:
    """Call `change` on a schema and on each one inside it."""
    if isinstance(schema, list):
        for item in schema:
            visit(item, change)
    elif isinstance(schema, dict):
        change(schema)
        for key, inner in schema.items():
            if key in _NESTED or (key in _NAMED and isinstance(inner, dict)):
                visit(inner if key in _NESTED else list(inner.values()), change)


def branches(schema: Any, root: Schema, seen: tuple[str, ...] = ()) -> Iterator[Schema]:
    """A schema, and all that describe the same value through a reference, a union or a condition."""
    if not isinstance(schema, dict):
        return
    yield schema
    if (reference := schema.get("$ref")) and reference not in seen:
        yield from branches(_target(reference, root), root, (*seen, reference))
    for branch in (*(one for key in _UNIONS for one in schema.get(key, ())), schema.get("then"), schema.get("else")):
        yield from branches(branch, root, seen)


def _target(reference: str, root: Schema) -> Schema:
    node: Any = root
    try:
        for step in reference.split("/")[1:]:
            node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, ValueError, TypeError):
        return {}
    return node if reference.startswith("#") and isinstance(node, dict) else {}


def _with_defs_only(root: Schema) -> Schema:
    """References to `definitions` and to other properties, as TypeScript's MCP servers write them, become `$defs`."""
    targets: Schema = {}

    def redirect(schema: Schema) -> None:
        if re.match("#/(definitions|properties)/", reference := str(schema.get("$ref"))):
            name = reference[2:].replace("/", ".")
            targets[name], schema["$ref"] = _target(reference, root), f"#/$defs/{name}"

    visit(root, redirect)
    if targets:
        root.pop("definitions", None)
        root["$defs"] = root.get("$defs", {}) | targets
    return root


def _types(schema: Schema) -> list[str]:
    kind = schema.get("type", [])
    return kind if isinstance(kind, list) else [kind]


def _describe(schema: Schema, constraints: Schema) -> None:
    if constraints:
        said = json.dumps(constraints, ensure_ascii=False)
        schema["description"] = f"{schema.get('description') or ''} (Also: {said})".lstrip()


def _plain_root(schema: Schema) -> Schema:
    """An object with the properties of all its branches."""
    kept = {key: value for key, value in schema.items() if key not in (*_UNIONS, "$ref", "enum", "const", "not")}
    if len(kept) == len(schema):
        return schema | {"type": "object"}
    options: dict[str, list[Any]] = {}
    for branch in branches(schema, schema):
        for name, inner in branch.get("properties", {}).items():
            if inner not in options.setdefault(name, []):
                options[name].append(inner)
    properties = {name: found[0] if len(found) == 1 else {"anyOf": found} for name, found in options.items()}
    kept |= {"type": "object", "properties": properties, "required": _required(schema, schema, ())}
    alternatives = [
        _required(branch, schema, ()) for key in ("anyOf", "oneOf") for branch in schema.get(key, ()) if branch
    ]
    if any(set(names) != set(kept["required"]) for names in alternatives):
        _describe(kept, {"requiredOneOf": alternatives})
    return kept


def _required(schema: Any, root: Schema, seen: tuple[str, ...]) -> list[str]:
    """The names that every value of `schema` has."""
    if not isinstance(schema, dict):
        return []
    names = list(schema.get("required", ()))
    if (reference := schema.get("$ref")) and reference not in seen:
        names += _required(_target(reference, root), root, (*seen, reference))
    for key in _UNIONS:
        each = [_required(branch, root, seen) for branch in schema.get(key, ())]
        names += [name for some in each for name in some if key == "allOf" or all(name in other for other in each)]
    return list(dict.fromkeys(names))


def _add_properties_and_items(exempt: set[int], schema: Schema) -> None:
    match schema.get("anyOf"):
        # `Model | dict` stays as it is: tau2-bench's own runner sends it to OpenAI so, and its scores must compare.
        case [{"$ref": _}, other] if other == _FREE_FORM:
            exempt.add(id(other))
    if "object" in _types(schema) and id(schema) not in exempt:
        schema.setdefault("properties", {})
    if isinstance(schema.get("items"), list):  # a tuple, as drafts before 2020 wrote it
        schema["prefixItems"] = schema.pop("items")
    if "array" in _types(schema):
        schema.setdefault("items", {})


def _describe_foreign_pattern(schema: Schema) -> None:
    try:
        with warnings.catch_warnings(action="ignore"):
            re.compile(str(schema.get("pattern", "")))
    except (re.error, OverflowError):
        _describe(schema, {"pattern": schema.pop("pattern")})


def _openapi(schema: Any, root: Schema, within: tuple[str, ...]) -> Schema:
    """In Gemini's subset of OpenAPI 3.0, which has no references. A recursive one ends as a bare type."""
    schema = dict(schema) if isinstance(schema, dict) else {}
    if reference := schema.pop("$ref", None):
        target = _target(reference, root)
        if reference in within:
            target = {"type": target.get("type", "object")}
        return _openapi(target | schema, root, (*within, reference))
    if "allOf" in schema:
        parts = [_openapi(part, root, within) for part in schema.pop("allOf")]
        return _merged([*parts, _openapi(schema, root, within)])

    options = schema.pop("anyOf", None) or schema.pop("oneOf", None) or []
    if isinstance(schema.get("type"), list) and not options:
        options = [{"type": kind} for kind in schema.pop("type")]
    if any(option == {"type": "null"} for option in options):
        options, schema["nullable"] = [option for option in options if option != {"type": "null"}], True
    if options:  # anyOf may have nothing beside it, so each option takes what they share
        shared = _openapi(schema, root, within) if "properties" in schema else None
        each = [
            _merged([shared, _openapi(option, root, within)]) if shared else _openapi(schema | option, root, within)
            for option in options
            if isinstance(option, dict)
        ]
        return each[0] if len(each) == 1 else {"anyOf": each}
    return _openapi_type(schema, root, within)


def _openapi_type(schema: Schema, root: Schema, within: tuple[str, ...]) -> Schema:
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    if None in schema.get("enum", ()):
        schema |= {"enum": [value for value in schema["enum"] if value is not None], "nullable": True}
    if schema.get("enum") and "type" not in schema:
        schema["type"] = {bool: "boolean", int: "integer", float: "number"}.get(type(schema["enum"][0]), "string")
    if schema.get("type") == "array":
        positions = schema.pop("prefixItems", None) or schema.get("items")
        schema["items"] = _openapi({"anyOf": positions} if isinstance(positions, list) else positions, root, within)
    else:
        schema.pop("items", None)
    properties = schema.pop("properties", None) or {}
    required = [name for name in schema.pop("required", None) or () if name in properties]
    if properties and schema.setdefault("type", "object") == "object":
        schema["properties"] = {name: _openapi(inner, root, within) for name, inner in properties.items()}
        schema |= {"required": required} if required else {}
    if isinstance(values := schema.pop("additionalProperties", None), dict) and values:
        schema["additionalProperties"] = _openapi(values, root, within)
    kept = {key: value for key, value in schema.items() if key in _OPENAPI}
    if not all(isinstance(value, str) for value in kept.get("enum", ())):
        del kept["enum"]
    _describe(kept, {key: value for key, value in schema.items() if key not in (*kept, *_NO_CONSTRAINT)})
    return kept


def _merged(parts: list[Schema]) -> Schema:
    whole = {key: value for part in parts for key, value in part.items()}
    if "properties" in whole:
        whole["properties"] = {name: inner for part in parts for name, inner in part.get("properties", {}).items()}
    if "required" in whole:
        whole["required"] = list(dict.fromkeys(name for part in parts for name in part.get("required", ())))
    return whole
