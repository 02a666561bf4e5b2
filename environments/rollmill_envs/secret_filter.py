"""The one secret filter. It knows this process's secrets by name, and puts `[hidden:NAME]` in their place.

Trials see the real text. Only what is stored, logged or shown is filtered, and a stored record gets its secrets back
before it is replayed, so no score depends on the filter.
"""

import json
import os
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from urllib.parse import quote, quote_plus

from rollmill_envs.errors import InputError

_SHORTEST = 6
_WORD = re.compile(r"[a-z _-]{,15}|[A-Z _-]{,15}|[A-Z][a-z]{,14}|[\d.]{,15}")
"""A stand-in such as `not-needed`, which a transcript may well hold for reasons of its own."""
_KEPT_VALUES = 8
"""Of one name. Trials under way may still hold a token that has been replaced."""
_PROBE_BYTES = 32
_MARK = "[hidden:"
_NAMELESS = "[hidden]"
_MARKED = re.compile(r"\[hidden:(?::|(\w+)(?::(\d))?\])")


def _in_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


_SPELLINGS: tuple[Callable[[str], str], ...] = (
    str,
    _in_json,
    lambda text: json.dumps(text)[1:-1],
    lambda text: json.dumps(text)[1:-1].replace("/", "\\/"),
    lambda text: _in_json(_in_json(text)),
    lambda text: repr(text)[1:-1],
    lambda text: quote(text, errors="replace"),
    lambda text: quote(text, safe="", errors="replace"),
    lambda text: quote_plus(text, errors="replace"),
)
"""Stored records name these by position, so new ones go last."""


def is_stand_in(value: str) -> bool:
    return len(value) < _SHORTEST or bool(_WORD.fullmatch(value))


class _Filter:
    """Never changed once made, so that any thread may use it."""

    def __init__(self, values: dict[str, tuple[str, ...]]) -> None:
        self.values = values
        self.marks: dict[str, str] = {}
        """By each spelling of each secret, what takes its place."""
        self.error_marks: dict[str, str] = {}
        """Also for those that look like stand-ins."""
        keys: set[str] = set()
        for name, versions in values.items():
            for value in versions:
                for number, spell in reversed(list(enumerate(_SPELLINGS))):
                    mark = f"{_MARK}{name}{f':{number}' * bool(number)}]" if name.isidentifier() else _NAMELESS
                    self.error_marks[spell(value)] = mark
                    if not is_stand_in(value):
                        self.marks[spell(value)] = mark
                        keys.update([] if " " in value else [spell(value)])
        self.keys = sorted({_bytes(_in_json(key)) for key in keys}, key=len, reverse=True)
        self.probes = {_bytes(text)[-_PROBE_BYTES:] for one in self.marks for text in (one, _in_json(one))}
        self.probes.update([_MARK.encode()] if self.marks else [])


def _bytes(text: str) -> bytes:
    return text.encode(errors="replace")


_filter = _Filter({})
_adding = threading.Lock()


def add_secret(name: str, value: str) -> None:
    """Hide a value from now on. It can be restored only if `name` is a variable's."""
    global _filter
    value = value.strip()
    with _adding:
        values = dict(_filter.values)
        older = tuple(one for one in values.pop(name, ()) if one != value)
        if len(value) >= _SHORTEST:
            _filter = _Filter(values | {name: (*older[1 - _KEPT_VALUES :], value)})


def add_variables(names: Iterable[str]) -> None:
    for name in names:
        add_secret(name, os.environ.get(name, ""))


def hide(text: str) -> str:
    return _replaced(text, _filter.marks)


def hide_in_error(text: str) -> str:
    """For errors and logs, which can spare a word that is only a stand-in. Call it before cutting the text short."""
    return _replaced(text, _filter.error_marks)


def hide_reversibly(text: str) -> str:
    """Text that only looks like a mark is escaped, or a model could have a secret put into its own words."""
    return _replaced(text, _filter.marks | {_MARK: f"{_MARK}:"})


def _replaced(text: str, marks: dict[str, str]) -> str:
    if not (found := sorted((one for one in marks if one in text), key=len, reverse=True)):
        return text
    return re.sub("|".join(map(re.escape, found)), lambda match: marks[match[0]], text)


def restore(text: str, secrets: Mapping[str, str]) -> str:
    """Undo `hide_reversibly` with today's values of the sweep's variables. One that is not set is empty."""

    def original(match: re.Match[str]) -> str:
        name, spelling = match[1], int(match[2] or 0)
        if name is None:
            return _MARK
        if name not in secrets or spelling >= len(_SPELLINGS):
            return match[0]
        if not (value := secrets[name].strip()):
            raise InputError(f"a stored trial held the value of {name}, and needs it to replay: `export {name}=...`")
        return _SPELLINGS[spelling](value)

    return _MARKED.sub(original, text)


def may_hold_secret(data: bytes) -> bool:
    """A quick look at encoded text, JSON or MessagePack, which spares nearly all of it the filter."""
    for probe in _filter.probes:  # noqa: SIM110  # a generator would cost more than the search
        if probe in data:
            return True
    return False


def may_hold_mark(data: bytes) -> bool:
    return _MARK.encode() in data


def without_keys(data: bytes) -> bytes:
    """JSON as it is digested, so that a request is found again after a key in it has been replaced.

    A value with a space in it stays: it is likelier a setting, whose change a replay must notice.
    """
    for key in _filter.keys:
        if key in data:
            data = data.replace(key, _NAMELESS.encode())
    return data
