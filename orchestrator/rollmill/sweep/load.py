"""A `Sweep` from a file, a dict or a stored run, with overrides applied."""

import os
import re
from collections.abc import Iterable, Mapping
from copy import copy
from pathlib import Path
from typing import Any

from rollmill.store.manifest import Manifest
from rollmill.sweep.arms import find_label
from rollmill.sweep.secrets import as_plain_text, without_spelled_secrets
from rollmill.sweep.shorthand import ROLES, dotted, label_of, suite_entries, with_value
from rollmill.sweep.spec import ModelEntry, Sweep
from rollmill.sweep.suites import ENTRY_KEYS, SUITE_OBJECT, options_of
from rollmill_envs.errors import InputError
from rollmill_tasks.origin import KeyPath, Origin, suggest
from rollmill_tasks.yaml_file import MAX_DEPTH, TEXT_KEYS, parse_yaml, read_located
from rollmill_workers.settings import Endpoint

SweepSource = str | os.PathLike[str] | Mapping[str, Any] | Sweep

_TEXT_KEYS = TEXT_KEYS | {"use", "model", "endpoint", "revision", "arm", "label", *(f"{role}.model" for role in ROLES)}


def load_sweep(source: SweepSource, overrides: Mapping[str, Any] | None = None, *, simulate: bool = False) -> Sweep:
    """`overrides` has dotted keys, as `--set` does."""
    if simulate:
        overrides = {**(overrides or {}), "simulate": True}
    if isinstance(source, Sweep):
        data, origin = source.as_data(), Origin(source.origin.name, source.origin.lines, {*source.origin.overridden})
    elif isinstance(source, Mapping):
        data, origin = dict(source), Origin()
    else:
        data, origin = _read(Path(source))
    return _safe_to_store(_validated(data, origin, overrides or {}))


def stored_sweep(manifest: Manifest, overrides: Mapping[str, Any] | None = None) -> Sweep:
    """The sweep that a run was last started with."""
    if not manifest.sweep:
        raise InputError(f"this run was made by `{manifest.kind}`, so it has no sweep to plan from.")
    if any(entry["use"] == SUITE_OBJECT for entry in manifest.sweep["suites"]):
        raise InputError("this run's suite was a Python object. Call rollmill.run with it again, and the same `out`.")
    if SUITE_OBJECT in repr([manifest.sweep.get(section) for section in ("agent", "arms", "matrix")]):
        raise InputError("this run's agent was a Python object. Call rollmill.run with it again, and the same `out`.")
    data = as_plain_text(manifest.sweep) if manifest.format_version == 1 else dict(manifest.sweep)
    return _safe_to_store(_validated(data, Origin("run.json"), overrides or {}), manifest.sweep)


def _safe_to_store(sweep: Sweep, stored: dict[str, Any] | None = None) -> Sweep:
    data, origin = sweep.as_data(), sweep.origin
    safe = without_spelled_secrets(data, origin, stored or {})
    return sweep if safe is data else origin.validate(Sweep, safe, context=origin)


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """The overrides that `--set KEY=VALUE` options stand for. A value is YAML."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not (key := re.sub(r"\[(\d+)\]", r".\1", key.strip())):
            raise InputError("--set takes KEY=VALUE, such as --set agent.temperature=0.7.")
        leaf = key.rpartition(".")[2]
        if leaf == "system" and not text.lstrip().startswith(("{file:", "[", '"')) and text != "null":
            overrides[key] = text  # Prose is rarely valid YAML.
        else:
            overrides[key] = parse_yaml(os.fsencode(text), Origin(f"--set {key}"), _TEXT_KEYS, at=(leaf,))
    return overrides


def _read(path: Path) -> tuple[dict[str, Any], Origin]:
    path = path.expanduser()
    data, origin = read_located(path, _TEXT_KEYS)
    if not isinstance(data, dict):
        raise origin.error((), "is not a sweep, which has at least `suites:` and `agent:`. `rollmill init` writes one.")
    data["name"] = data.get("name") or path.stem
    data["directory"] = path.absolute().parent / Path(str(data.get("directory") or "")).expanduser()
    return data, origin


def _validated(data: dict[str, Any], origin: Origin, overrides: Mapping[str, Any]) -> Sweep:
    for key in overrides:
        if key.count(".") >= MAX_DEPTH:
            raise InputError(f"{key[:40]}...: is nested more than {MAX_DEPTH} levels deep.")
    # Axes and options for every suite go in last, when labels and each suite's options are known.
    axes = dotted(data["matrix"]) if isinstance(data.get("matrix"), Mapping) else {}
    late = {key for key in overrides if key.startswith("suite.") or key in axes}
    for key, value in overrides.items():
        if key not in late:
            data = _override(data, key, value, origin)
    sweep = origin.validate(Sweep, data, context=origin)
    for key in overrides:
        if sweep.arms and all(key in settings for settings in sweep.arms.values()):
            raise InputError(f"{key}: overriding it would change nothing, since every named arm sets its own.")
    if not (late or overrides.keys() & sweep.matrix.keys()):
        return sweep
    data = sweep.as_data()
    for key, value in overrides.items():
        if key in sweep.matrix:
            _narrow(data, key, value, origin)
        elif key.startswith("suite."):
            data = _override_suites(sweep, data, key, value)
        elif key in late:
            data = _override(data, key, value, origin)
    return origin.validate(Sweep, data, context=origin)


def _override(data: dict[str, Any], key: str, value: Any, origin: Origin) -> dict[str, Any]:
    section, _, rest = key.partition(".")
    data, current = copy(data), data.get(section)
    path: KeyPath = tuple(key.split("."))
    if section == "suites" and rest:
        data[section] = suite_entries(current or [])
        position, *inner = rest.split(".")
        if not (position.isdecimal() and int(position) < len(data[section])):
            raise InputError(
                f"{key}: write suite.OPTION for every suite that has it, or suites.0.OPTION for the first."
            )
        path = (section, int(position), *inner)
    elif section in ("matrix", "baseline") and rest:
        data[section] = dotted(current) if isinstance(current, Mapping) else {}
        path = (section, rest)
        if section == "matrix" and value is None and rest in data[section]:
            del data[section][rest]
            return data
    elif section in ("models", "endpoints") and rest:
        # Names such as gpt-4.1 have dots of their own: the name ends where a known field begins.
        fields = (ModelEntry if section == "models" else Endpoint).model_fields
        end = next((n for n in range(2, len(path)) if path[n] in fields), max(2, len(path) - 1))
        path = (section, ".".join(map(str, path[1:end])), *path[end:])
    elif section in ROLES and isinstance(current, str):
        data[section] = {"model": current}
    origin.overridden.add(path)
    changed: dict[str, Any] = with_value(data, path, value)
    return changed


def _override_suites(sweep: Sweep, data: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    inner = key.removeprefix("suite.")
    option = inner.partition(".")[0]
    options = [ENTRY_KEYS | options_of(sweep, index) for index in range(len(sweep.suites))]
    having = [index for index, known in enumerate(options) if option in known]
    if not having:
        raise InputError(f"{key}: no suite in the sweep has this option.{suggest(option, set().union(*options))}")
    for index in having:
        data = _override(data, f"suites.{index}.{inner}", value, sweep.origin)
    return data


def _narrow(data: dict[str, Any], axis: str, value: Any, origin: Origin) -> None:
    """An override of what an axis varies leaves the axis with that one value, instead of being ignored."""
    values = data["matrix"][axis]
    label = find_label(values, value)
    data["matrix"][axis] = [value] if label is None else {label: values[label]}
    origin.overridden.add(("matrix", axis))

    def still_applies(rule: Mapping[str, Any]) -> bool:
        wanted = rule[axis] if isinstance(rule[axis], list) else [rule[axis]]
        return any((find_label(values, one) or label_of(one)) == label for one in wanted)

    rules = [dotted(rule) for rule in data.get("exclude", ())]
    kept = [rule for rule in rules if axis not in rule or still_applies(rule)]
    data["exclude"] = [{**rule, axis: label} if axis in rule else rule for rule in kept]
    if isinstance(data.get("baseline"), Mapping):
        data["baseline"] = {key: other for key, other in dotted(data["baseline"]).items() if key != axis} or None
