"""The one reader for YAML that people type.

It builds plain data from the parser's events, so that limits hold before anything is expanded and scalars mean what
they seem to: `no`, `2024-05-01`, `12:30` and `007` are text, `1e6` is a number, and mapping keys are always text.
"""

import math
import re
from collections.abc import Collection, Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import yaml

from rollmill_envs.errors import InputError
from rollmill_envs.hints import did_you_mean
from rollmill_tasks.origin import KeyPath, Origin

MAX_BYTES = 64 * 2**20
MAX_DEPTH = 64
MAX_VALUES = 2_000_000
MAX_ALIASED_VALUES = 200_000

TEXT_KEYS = frozenset({"id", "task_id", "tasks", "name"})
"""Under these keys a scalar, or each scalar of a list, keeps its spelling: `1.10` is not `1.1`."""

_PASSED_ON = frozenset({"arguments", "parameters", "init", "expect", "metadata", "extra_body"})
"""Data for a server or a grader, inside which `id: 3` is a number like any other."""

_NULLS = {"", "~", "null", "Null", "NULL"}
_BOOLEANS = {"true": True, "false": False}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,99}|[1-9][0-9]{0,2}(_[0-9]{3}){1,9})")
_FLOAT = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_STRING_TAG = "tag:yaml.org,2002:str"
_USUAL_CAUSES = {
    b"\t": "Indent with spaces, not tabs.",
    "\N{NO-BREAK SPACE}".encode(): "Replace the no-break space on this line or the one above with a plain space.",
    b"```": "Remove the Markdown fence.",
}
_GENERAL_ADVICE = "Check the indentation, close each bracket and quote, and quote text that has `: ` in it."


def read_yaml(path: str | Path) -> Any:
    return read_located(path)[0]


def read_located(path: str | Path, text_keys: Collection[str] = TEXT_KEYS) -> tuple[Any, Origin]:
    """A file's data, and the line of each of its keys."""
    origin = Origin(str(path))
    return parse_yaml(read_bytes(path), origin, text_keys), origin


def read_bytes(path: str | Path) -> bytes:
    """A file that the user named, up to the size limit."""
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        hint = did_you_mean(Path(path).name, [other.name for other in Path(path).parent.glob("*")])
        raise InputError(f"{path}: no such file.{hint}") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path}: is larger than the limit of {MAX_BYTES // 2**20} MiB.")
    return content


def parse_yaml(source: bytes, origin: Origin, text_keys: Collection[str] = TEXT_KEYS, at: KeyPath = ()) -> Any:
    """The data of one document, which belongs at `at`. Lines are recorded in `origin`."""
    # The parser's own messages quote the line, which may hold a key, so only their parts are used.
    try:
        return _Builder(source, origin, text_keys).document(at)
    except yaml.MarkedYAMLError as error:
        raise InputError(_syntax_message(origin.name, source, error)) from None
    except yaml.reader.ReaderError as error:
        line = source.count(b"\n", 0, error.position) + 1
        raise InputError(f"{origin.name}:{line}: is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None


def _syntax_message(name: str, source: bytes, error: yaml.MarkedYAMLError) -> str:
    lines = [mark.line for mark in (error.problem_mark, error.context_mark) if mark] or [0]
    context = f" {error.context} from line {lines[-1] + 1}" if lines[-1] != lines[0] else ""
    nearby = b"\n".join(source.split(b"\n", lines[0] + 1)[max(0, lines[0] - 1) : lines[0] + 1])
    advice = next((fix for mark, fix in _USUAL_CAUSES.items() if mark in nearby), _GENERAL_ADVICE)
    return f"{name}:{lines[0] + 1}: is not valid YAML: {error.problem}{context}. {advice}"


class _Builder:
    def __init__(self, source: bytes, origin: Origin, text_keys: Collection[str]) -> None:
        self._events: Iterator[Any] = yaml.parse(source, Loader=yaml.CSafeLoader)
        self._origin = origin
        self._text_keys = text_keys
        self._anchors: dict[str, tuple[Any, int, int, int]] = {}
        """Each anchor's value, its count of values, its characters and its depth."""
        self._values = self._aliased = self._characters = self._deepest = 0

    def document(self, at: KeyPath) -> Any:
        data = None
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                found = self._value(next(self._events), at, bool(at) and at[-1] in self._text_keys)
                if data is not None and found is not None:
                    raise self._error(event, "a second document starts here. Remove the `---`.")
                data = data if found is None else found
        return data

    def _error(self, event: Any, message: str) -> InputError:
        return InputError(f"{self._origin.name}:{_line(event)}: {message}")

    def _count(self, event: Any, values: int, characters: int, depth: int) -> None:
        self._values += values
        self._characters += characters
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise self._error(event, f"is nested more than {MAX_DEPTH} levels deep.")
        if self._values > MAX_VALUES:
            raise self._error(event, f"holds more than {MAX_VALUES:,} values.")
        if self._aliased > MAX_ALIASED_VALUES or self._characters > MAX_BYTES:
            limit = f"{MAX_ALIASED_VALUES:,} values or {MAX_BYTES // 2**20} MiB"
            raise self._error(event, f"its aliases expand to more than {limit}.")

    def _value(self, event: Any, path: KeyPath, as_text: bool) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, len(path))
        if event.tag not in (None, _STRING_TAG):
            raise self._error(event, "tags are not read. Quote text that starts with `!`.")
        values, characters, deepest = self._values, self._characters, self._deepest
        self._deepest = 0
        is_scalar = isinstance(event, yaml.ScalarEvent)
        self._count(event, 1, len(event.value) if is_scalar else 0, len(path))
        if is_scalar:
            value = event.value if event.style or event.tag else _scalar(event.value, as_text)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self._list(path, as_text)
        else:
            value = self._mapping(path, event.flow_style)
        if event.anchor:
            size = self._values - values, self._characters - characters, self._deepest - len(path)
            self._anchors[event.anchor] = (value, *size)
        self._deepest = max(self._deepest, deepest)
        return value

    def _alias(self, event: Any, depth: int) -> Any:
        if event.anchor not in self._anchors:
            raise self._error(event, "no complete anchor has this name. Quote text that starts with `*`.")
        value, values, characters, height = self._anchors[event.anchor]
        self._aliased += values
        self._count(event, values, characters, depth + height)
        return deepcopy(value)

    def _list(self, path: KeyPath, as_text: bool) -> list[Any]:
        items: list[Any] = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            self._origin.lines[item := (*path, len(items))] = _line(event)
            items.append(self._value(event, item, as_text))
        return items

    def _mapping(self, path: KeyPath, in_braces: bool) -> dict[str, Any]:
        own: dict[str, Any] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                raise self._error(event, "a key must be plain text. Quote text that starts with `{` or `[`.")
            key, item = event.value, (*path, event.value)
            if key in own:
                raise self._error(event, f"{key!r} is already set on line {self._origin.lines[item]}. Keep one.")
            self._origin.lines[item] = _line(event)
            self._characters += len(key)
            value = next(self._events)
            # YAML reads {rpm:600} and {rpm: 6,000} as having a key without a value, which nobody means.
            if in_braces and isinstance(value, yaml.ScalarEvent) and not (value.value or value.style):
                fix = "Put a space after each colon, write numbers without commas, and quote text that has one."
                raise self._error(event, f"a key in braces has no value. {fix}")
            own[key] = self._value(value, item, key in self._text_keys and _PASSED_ON.isdisjoint(path))
        merged = own.pop("<<", [])
        for defaults in merged if isinstance(merged, list) else [merged]:
            if not isinstance(defaults, dict):
                raise self._origin.error((*path, "<<"), "only mappings can be merged.")
            own |= {key: value for key, value in defaults.items() if key not in own}
        return own


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _scalar(text: str, as_text: bool) -> Any:
    if text in _NULLS:
        return None
    if as_text:
        return text
    if _INTEGER.fullmatch(text):
        return int(text)
    if len(text) <= 100 and _FLOAT.fullmatch(text) and math.isfinite(float(text)):
        return float(text)
    return _BOOLEANS.get(text.lower(), text)
