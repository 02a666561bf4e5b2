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
from rollmill_envs.secret_parts import Side, replace_parts, shortest_parts

_SHORTEST = 6
_WORD = re.compile(r"[a-z _-]{,15}|[A-Z _-]{,15}|[A-Z][a-z]{,14}|[\d.]{,15}")
"""A stand-in such as `not-needed`, which a transcript may well hold for reasons of its own."""
_KEPT_VALUES = 8
"""Of one name. Trials under way may still hold a token that has been replaced."""
_MARK = "[hidden:"
_NAMELESS = "[hidden]"


def _in_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


_ESCAPES: dict[str, Callable[[str], str]] = {
    "j": _in_json,
    "a": lambda text: json.dumps(text)[1:-1],
    "s": lambda text: json.dumps(text)[1:-1].replace("/", "\\/"),
    "r": lambda text: repr(text)[1:-1],
    "x": lambda text: ascii(text)[1:-1],
    "b": lambda text: repr(_bytes(text))[2:-1],
    "p": lambda text: quote(text, errors="replace"),
    "u": lambda text: quote(text, safe="", errors="replace"),
    "q": lambda text: quote_plus(text, errors="replace"),
}
"""By the letters with which a mark says how its secret was escaped, as in `[hidden:NAME:jj]` for JSON within JSON."""
_DEEPEST = 3
_NEVER_ESCAPED = re.compile(r"[A-Za-z0-9_.~-]{8,64}")
_MARKED = re.compile(rf"\[hidden:(?::|(\w+)(?::([{''.join(_ESCAPES)}]{{1,{_DEEPEST}}})|:(first|last)(\d+))?\])")


def _spellings(value: str) -> dict[str, str]:
    """Each way in which text may hold a value, with its escapes."""
    found = {value: ""}
    for depth in range(_DEEPEST):
        for text, letters in list(found.items()):
            for letter in "jasr" if depth else _ESCAPES:
                found.setdefault(_ESCAPES[letter](text), letters + letter)
    return found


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
        self.keys: dict[bytes, set[bytes]] = {}
        """By a short part to search for, the spellings in JSON of those that are digested as `[hidden]`."""
        self.sides: dict[str, list[Side]] = {}
        """By the shortest beginning or end that is hidden too."""
        probes = set()
        # Of two names for one value, a variable's wins, and then the later.
        for name, versions in sorted(values.items(), key=lambda item: item[0].isidentifier()):
            for value in versions:
                marks = {text: _mark(name, letters) for text, letters in _spellings(value).items()}
                self.error_marks |= marks
                if is_stand_in(value):
                    continue
                self.marks |= marks
                in_json = {_bytes(_in_json(text)) for text in marks}
                part = max(reversed(_NEVER_ESCAPED.findall(value)), key=len, default="").encode()
                own = [part] if part else [*in_json, *map(_bytes, marks)]
                parts = shortest_parts(name, value)
                for text, side in parts:
                    self.sides.setdefault(text, []).append(side)
                # A part that no escape changes finds the whole as well, which saves a search.
                finds_whole = any(quote(text, safe="") == text for text, _ in parts)
                own = [*(text.encode() for text, _ in parts), *(() if finds_whole else own)]
                probes.update([*own, _MARK.encode()])
                for probe in () if " " in value else own:
                    self.keys.setdefault(probe, set()).update(in_json)
        self.probes = tuple(probes)


def _mark(name: str, escapes: str) -> str:
    return f"{_MARK}{name}{':' * bool(escapes)}{escapes}]" if name.isidentifier() else _NAMELESS


def _part_mark(side: Side, length: int) -> str:
    return _mark(side.name, f"{'last' if side.is_end else 'first'}{length}")


def _bytes(text: str) -> bytes:
    return text.encode(errors="replace")


_filter = _Filter({})
_adding = threading.Lock()


def add_secret(name: str, value: str) -> None:
    """Hide a value from now on. It can be restored only if `name` is a variable's."""
    global _filter
    value = value.strip()
    with _adding:
        if _filter.error_marks.get(value) == _mark(name, ""):
            return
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
    found = sorted((one for one in marks if one in text), key=len, reverse=True)
    pieces = re.split(f"({'|'.join(map(re.escape, found))})", text) if found else [text]
    return "".join(
        marks[piece] if at % 2 else replace_parts(piece, _filter.sides, _part_mark) for at, piece in enumerate(pieces)
    )


def restore(text: str, secrets: Mapping[str, str]) -> str:
    """Undo `hide_reversibly` with today's values of the sweep's variables. One that is not set is empty."""

    def original(match: re.Match[str]) -> str:
        if (name := match[1]) is None:
            return _MARK
        if name not in secrets:
            return match[0]
        if not (value := secrets[name].strip()):
            raise InputError(f"a stored trial held the value of {name}, and needs it to replay: `export {name}=...`")
        if match[3]:
            return value[: int(match[4])] if match[3] == "first" else value[-int(match[4]) :]
        for letter in match[2] or "":
            value = _ESCAPES[letter](value)
        return value

    return _MARKED.sub(original, text)


def as_digested(text: str) -> str:
    """Text that was hidden reversibly, as `without_keys` gave it."""
    return _MARKED.sub(lambda match: _NAMELESS if match[1] else _MARK, text)


def hidden_names(data: bytes) -> list[str]:
    """The variables whose values stored text held."""
    return sorted({match[1] for match in _MARKED.finditer(data.decode(errors="replace")) if match[1]})


def may_hold_secret(data: bytes) -> bool:
    """A quick look at encoded text, JSON or MessagePack, which spares nearly all of it the filter."""
    for probe in _filter.probes:  # noqa: SIM110  # a generator would cost more than the search
        if data.rfind(probe) >= 0:  # twice as quick as `in`
            return True
    return False


def may_hold_mark(data: bytes) -> bool:
    return _MARK.encode() in data


def without_keys(data: bytes) -> bytes:
    """JSON as it is digested, so that a request is found again after a key in it has been replaced.

    A value with a space in it stays: it is likelier a setting, whose change a replay must notice.
    """
    found = False
    for probe in (keys := _filter.keys):
        if data.rfind(probe) >= 0:
            found = True
            for key in sorted(keys[probe], key=len, reverse=True):
                data = data.replace(key, _NAMELESS.encode())
    return replace_parts(data.decode(), _filter.sides, lambda *_: _NAMELESS).encode() if found else data
