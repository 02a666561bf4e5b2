"""Tools under the names and schemas that a provider accepts, and calls translated between those and the suite's own."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from zlib import crc32

from rollmill_workers.models.apis.schemas import Schema, adapted, branches, visit
from rollmill_workers.models.providers import NameRule, Profile, SchemaRule
from rollmill_workers.models.turn import Turn
from rollmill_workers.models.wire.codec import encode, parse_arguments


@dataclass(frozen=True)
class _Keys:
    """New names for the parameters that `schema` declares. Keys of free-form objects are data, and stay."""

    schema: Schema
    names: dict[str, str]

    def apply(self, arguments: str) -> str:
        given = parse_arguments(arguments)
        try:
            renamed = self._renamed(given, [self.schema])
        except RecursionError:
            return arguments
        return arguments if renamed == given else encode(renamed).decode()

    def _renamed(self, value: Any, schemas: list[Any]) -> Any:
        found = [branch for schema in schemas for branch in branches(schema, self.schema)]
        if found and isinstance(value, list):
            items = [branch.get(key) for branch in found for key in ("items", "prefixItems")]
            items = [one for some in items for one in (some if isinstance(some, list) else [some])]
            return [self._renamed(item, items) for item in value]
        if not (found and isinstance(value, dict)):
            return value
        renamed = {}
        for key, inner in value.items():
            declared = [branch["properties"][key] for branch in found if key in branch.get("properties", ())]
            name = self.names.get(key, key) if declared else key
            others = [
                schema
                for branch in found
                for schema in (branch.get("additionalProperties"), *branch.get("patternProperties", {}).values())
            ]
            renamed[key if name in value else name] = self._renamed(inner, declared or others)
        return renamed


class Tools:
    """One set of tools, for one model."""

    def __init__(self, schemas: Sequence[Mapping[str, Any]], profile: Profile) -> None:
        self.schemas = schemas
        """Held so that its id, by which this is found, stays its own."""
        self.encoded = b""
        self._rule = profile.tool_name
        names = [schema["function"]["name"] for schema in schemas if "function" in schema]
        self._sent = dict(zip(names, names, strict=True)) | _legal_names(names, self._rule)
        self._own = {sent: name for name, sent in self._sent.items() if sent != name}
        self._keys: dict[str, tuple[_Keys, _Keys]] = {}
        """By the tool's own name: outwards, and back."""
        self._profile = profile

    def as_sent(self) -> Sequence[Mapping[str, Any]]:
        profile = self._profile
        if not (profile.tool_name or profile.schema_rules):
            return self.schemas
        return [self._tool(schema) if "function" in schema else schema for schema in self.schemas]

    def _tool(self, schema: Mapping[str, Any]) -> Mapping[str, Any]:
        function, profile = dict(schema["function"]), self._profile
        if (parameters := function.get("parameters")) is not None:
            function["parameters"], keys = _parameters(encode(parameters), profile.parameter_name, profile.schema_rules)
            if keys:
                self._keys[function["name"]] = keys
            if "openapi_subset" in profile.schema_rules and "properties" not in function["parameters"]:
                del function["parameters"]
        return {**schema, "function": function | {"name": self._sent[function["name"]]}}

    def name_out(self, name: str) -> str:
        """A history may also name a tool that is not offered, or that the model made up."""
        return self._sent.get(name) or _legal_names([name], self._rule).get(name, name)

    def choice_out(self, choice: Any) -> Any:
        """A `tool_choice` of any API, with the names under which its tools are sent."""
        if isinstance(choice, list):
            return list(map(self.choice_out, choice))
        if not isinstance(choice, dict):
            return choice
        return {
            key: self._sent.get(value, value) if key == "name" and isinstance(value, str) else self.choice_out(value)
            for key, value in choice.items()
        }

    def arguments_out(self, name: str, arguments: str) -> str:
        return self._keys[name][0].apply(arguments) if name in self._keys else arguments

    def restore(self, turn: Turn) -> None:
        """Give a reply's calls the suite's own names."""
        if not (self._own or self._keys):
            return
        for call in turn.calls:
            call.name = self._own.get(call.name, call.name)
            if call.name in self._keys:
                call.arguments = self._keys[call.name][1].apply(call.arguments)
        for item in turn.native if isinstance(turn.native, list) else ():
            if item.get("type") in ("function_call", "tool_use"):  # These are filled in again from the calls.
                item.pop("name", None)
                item.pop("arguments", None)


@lru_cache(maxsize=4096)
def _parameters(
    encoded: bytes, rule: NameRule | None, schema_rules: tuple[SchemaRule, ...]
) -> tuple[Schema, tuple[_Keys, _Keys] | None]:
    schema = json.loads(encoded)
    declared: list[str] = []
    visit(schema, lambda node: declared.extend(node.get("properties") or ()))
    keys = None
    if names := _legal_names(declared, rule):
        visit(schema, lambda node: _rename(node, names))
        back = _Keys(json.loads(json.dumps(schema)), {sent: name for name, sent in names.items()})
        keys = _Keys(json.loads(encoded), names), back
    return adapted(schema, schema_rules), keys


def _rename(schema: Schema, names: Mapping[str, str]) -> None:
    if schema.get("properties"):
        schema["properties"] = {names.get(key, key): inner for key, inner in schema["properties"].items()}
    if isinstance(schema.get("required"), list):
        schema["required"] = [names.get(key, key) for key in schema["required"]]
    if isinstance(schema.get("$ref"), str):
        schema["$ref"] = re.sub(r"(?<=/properties/)[^/]+", lambda key: names.get(key[0], key[0]), schema["$ref"])


def _legal_names(names: Collection[str], rule: NameRule | None) -> dict[str, str]:
    """For each name that breaks the rule, one that keeps it and that no other has."""
    if rule is None:
        return {}
    legal, taken = {}, set(names)
    for name in dict.fromkeys(names):
        new = re.sub(f"[^{rule.characters}]", "_", name)
        new = new if re.match(f"[{rule.first or rule.characters}]", new) else f"_{new}"
        if new == name and len(name) <= rule.longest:
            continue
        while new in taken or len(new) > rule.longest:
            new = f"{new[: rule.longest - 9]}_{crc32(encode((name, new))):08x}"
        legal[name] = new
        taken.add(new)
    return legal
