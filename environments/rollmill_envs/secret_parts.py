"""Finding the beginning or the end of a secret, in text that was cut in the middle of one."""

import re
from collections.abc import Callable, Mapping
from os.path import commonprefix
from typing import NamedTuple

_SHORTEST = 16
_SHORTEST_BEYOND_WORDS = 12
_PLAIN = re.compile(r"[!#-\[\]-~]+")
"""The same in JSON, and without the spaces of ordinary text."""
_WORDS = re.compile(r"eyJ[\w-]*\.|(?:\d{,5}[a-z]{,12}\d{,2}[-_./:@])*")
"""What anyone may write, at either end: a JWT's header, `sk-ant-api03-`, a host or a folder."""


class Side(NamedTuple):
    name: str
    value: str
    is_end: bool


def shortest_parts(name: str, value: str) -> list[tuple[str, Side]]:
    """The shortest beginning and end that count as the secret's."""
    if not _PLAIN.fullmatch(value):
        return []
    parts = []
    for is_end, text in enumerate((value, value[::-1])):
        words = _WORDS.match(text)
        # Long tokens of one issuer begin alike.
        length = max(_SHORTEST, (words.end() if words else 0) + max(_SHORTEST_BEYOND_WORDS, len(value) // 8))
        if length < len(value):
            parts.append((value[-length:] if is_end else value[:length], Side(name, value, bool(is_end))))
    return parts


def replace_parts(text: str, sides: Mapping[str, list[Side]], mark: Callable[[Side, int], str]) -> str:
    """`sides` are by their shortest part. `mark` gets the length that was found. Of equally long ones the last wins."""
    if not (found := [part for part in sides if part in text]):
        return text
    pattern, pieces, done = re.compile("|".join(map(re.escape, found))), [], 0
    while match := pattern.search(text, done):
        lengths = {side: _length(side, match, done) for side in reversed(sides[match[0]])}
        side = max(lengths, key=lengths.__getitem__)
        start = match.end() - lengths[side] if side.is_end else match.start()
        pieces += [text[done:start], mark(side, lengths[side])]
        done = start + lengths[side]
    return "".join([*pieces, text[done:]])


def _length(side: Side, match: re.Match[str], earliest: int) -> int:
    text, (start, end), most = match.string, match.span(), len(side.value)
    if side.is_end:
        pair = [text[max(earliest, end - most) : end][::-1], side.value[::-1]]
    else:
        pair = [text[start : start + most], side.value]
    return len(commonprefix(pair))  # noqa: RUF071  # these are not paths
