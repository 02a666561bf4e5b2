"""Turns the several ways of writing a sweep into the one that is validated and stored."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from pydantic import BaseModel

from rollmill_envs.errors import InputError
from rollmill_envs.signatures import name_of
from rollmill_tasks.origin import KeyPath, Origin
from rollmill_tasks.yaml_file import read_bytes

ROLES = ("agent", "user", "judge")
SECTIONS = (*ROLES, "suite")
"""What an axis or a named arm may set."""

_LONGEST_LABEL = 64


def expand_shorthand(written: dict[str, Any], origin: Origin) -> dict[str, Any]:
    data = dict(written)
    directory = data["directory"] = Path(str(data.get("directory") or "")).expanduser().absolute()
    reader = _Reader(directory, origin)
    for role in data.keys() & set(ROLES):
        data[role] = reader.section({"model": data[role]} if isinstance(data[role], str) else data[role], (role,))
    if data.get("suites") is not None:
        entries = enumerate(suite_entries(data["suites"]))
        data["suites"] = [reader.section(entry, ("suites", index)) for index, entry in entries]
    if isinstance(data.get("matrix"), Mapping):
        data["matrix"] = {axis: reader.axis(axis, values) for axis, values in dotted(data["matrix"]).items()}
    if isinstance(data.get("exclude"), Mapping):
        data["exclude"] = [data["exclude"]]
    if "arms" in data:
        data["arms"] = reader.arms(data["arms"])
    return data


def suite_entries(suites: Any) -> list[Any]:
    """`suites` may be one entry, and an entry may be just what it would `use`."""
    entries = suites if isinstance(suites, list | tuple) else [suites]
    entries = [dict(entry) if isinstance(entry, BaseModel) else entry for entry in entries]
    entries = [entry if isinstance(entry, dict) else {"use": entry} for entry in entries]
    return [{**entry, "use": str(entry["use"])} if isinstance(entry.get("use"), Path) else entry for entry in entries]


def dotted(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Read `{agent: {model: x}}` and `{agent: x}` as `{agent.model: x}`."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        nested = key in SECTIONS and isinstance(value, Mapping)
        key = f"{key}.model" if key in ROLES and not nested and value is not None else key
        for name, inner in ({f"{key}.{k}": v for k, v in value.items()} if nested else {str(key): value}).items():
            if name in flat:
                raise InputError(f"{name} is set twice, once dotted and once nested. Keep one.")
            flat[name] = inner
    return flat


def with_value(data: Any, path: Sequence[str | int], value: Any) -> Any:
    """A copy of `data` with `value` at `path`. The original is left as it was."""
    if not path:
        return value
    head = path[0]
    if isinstance(head, int):
        return [*data[:head], with_value(data[head], path[1:], value), *data[head + 1 :]]
    data = data.model_dump(exclude_unset=True) if isinstance(data, BaseModel) else data
    mapping = data if isinstance(data, Mapping) else {}
    return {**mapping, head: with_value(mapping.get(head), path[1:], value)}


def canonical(value: Any) -> Any:
    """The same data, with whole numbers as integers, so that 0 and 0.0 have one digest and one label."""
    if isinstance(value, Mapping):
        return {str(key): canonical(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [canonical(inner) for inner in value]
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def label_of(value: Any) -> str:
    """How a value without a label of its own appears in arm names and factors."""
    if _names_file(value):
        return Path(value["file"]).stem
    if isinstance(value, list | tuple):
        return "+".join(map(label_of, value)) or "none"
    if isinstance(value, Mapping):
        return "+".join(f"{key}:{label_of(inner)}" for key, inner in value.items()) or "none"
    if callable(value):
        return name_of(value)
    if isinstance(value, bool | int | float):
        return msgspec.json.encode(canonical(value)).decode()
    return "default" if value is None else " ".join(str(value).split()) or "empty"


def _names_file(value: Any) -> bool:
    return isinstance(value, Mapping) and value.keys() == {"file"} and isinstance(value["file"], str | Path)


class _Reader:
    def __init__(self, directory: Path, origin: Origin) -> None:
        self._directory = directory
        self._origin = origin

    def _value(self, value: Any, path: KeyPath) -> Any:
        if not _names_file(value):
            return value
        file = self._directory / Path(value["file"]).expanduser()
        with self._origin.blame(path):
            try:
                return io.TextIOWrapper(io.BytesIO(read_bytes(file)), encoding="utf-8-sig").read().rstrip("\n")
            except UnicodeDecodeError:
                raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None

    def section(self, settings: Any, path: KeyPath) -> Any:
        if not isinstance(settings, Mapping):
            return settings
        return {key: self._value(value, (*path, key)) for key, value in settings.items()}

    def axis(self, axis: str, values: Any) -> dict[str, Any]:
        path = ("matrix", axis)
        if isinstance(values, Mapping) and not _names_file(values):
            labelled = {label_of(label): value for label, value in values.items()}
        elif isinstance(values, list | tuple | range):
            labelled = {}
            for position, value in enumerate(values, 1):
                label = label_of(value)
                if isinstance(value, Mapping) and value.keys() in ({"label", "value"}, {"label", "file"}):
                    label, value = label_of(value["label"]), value.get("value", {"file": value.get("file")})
                if len(label) > _LONGEST_LABEL and not axis.endswith(".model"):
                    label = f"{label[:20].rstrip()}...#{position}"
                if label in labelled:
                    hint = "Remove one, or label them: {first: ..., second: ...}."
                    raise self._origin.error(path, f"two values are both called {label!r}. {hint}")
                labelled[label] = value
        else:
            raise self._origin.error(
                path, "should be a list of values, such as [a, b], or a mapping of labels to them."
            )
        if not labelled:
            raise self._origin.error(path, "has no values.")
        return {label: self._value(value, path) for label, value in labelled.items()}

    def arms(self, arms: Any) -> Any:
        if isinstance(arms, list | tuple):
            named: dict[str, Any] = {}
            for index, arm in enumerate(arms):
                if not isinstance(arm, Mapping) or arm.get("name") in (None, ""):
                    raise self._origin.error(("arms", index), "needs a name, as in {name: cold, agent.temperature: 0}.")
                if (name := str(arm["name"])) in named:
                    raise self._origin.error(("arms", index), f"another arm is called {name!r}. Rename one.")
                named[name] = {key: value for key, value in arm.items() if key != "name"}
                if line := self._origin.lines.get(("arms", index)):
                    self._origin.lines["arms", name] = line
            arms = named
        if not isinstance(arms, Mapping):
            return arms
        return {name: self._arm(settings or {}, ("arms", name)) for name, settings in arms.items()}

    def _arm(self, settings: Any, path: KeyPath) -> Any:
        if not isinstance(settings, Mapping):
            return settings
        return {key: self._value(value, (*path, key)) for key, value in dotted(settings).items()}
