"""What a search looks for, in the text that pages show and in the stored bytes behind that text."""

import json
import re
from functools import cache

from rollmill.reducer.layout import grouped

_TOKENS = re.compile(r'((?:,\s*)?"(\w+)"\s*:|\w+|\S)')
_WORD = re.compile(r"\w")
_BETWEEN = "\u203a"
"""A page puts this between a table and a key."""
_STORED_AS_SHOWN = re.compile(rf"\\\w+|([0-9A-Za-z]{{4,}}|[^\x00-\x7f\s{_BETWEEN}]+)")
"""A page also has short words of its own, such as a list's index, and spells control characters out."""
_MOST_CLUES = 3
_BEFORE, _AFTER = 50, 90


class Phrase:
    """Case does not matter, nor does spacing, which pages and the clipboard change."""

    def __init__(self, text: str) -> None:
        parts, previous = [], ""
        for token, key in _TOKENS.findall(text):
            if previous:
                parts.append(r"\s+" if _WORD.match(previous) and _WORD.match(token) else r"\s*")
            exact = r"\s*".join(map(_spellings, re.findall(r"\w+|\S", token)))
            # A call's arguments are shown as names beside values, and looked for as JSON too.
            parts.append(rf"(?:{exact}|(?<![^\n]){_spellings(key)}\n)" if key else exact)
            parts[-1] += "?" * (token == _BETWEEN and text.strip() != token)
            previous = token
        self.pattern = re.compile("".join(parts), re.IGNORECASE)
        clues = sorted(filter(None, _STORED_AS_SHOWN.findall(text)), key=len, reverse=True)
        self.clues = list(map(_spellings, clues[:_MOST_CLUES]))
        """Patterns that all occur, in some case, in the stored bytes of a trial that shows the phrase."""


def _spellings(token: str) -> str:
    """A tool may have escaped a character, and each JSON string around its result escapes that again."""

    def spelled(character: str) -> str:
        if character.isascii():
            return re.escape(character)
        cases = sorted({character, character.lower(), character.upper(), *_cases().get(character.casefold(), ())})
        escaped = (json.dumps(case)[1:-1].replace("\\", r"\\{1,8}") for case in cases)
        return f"(?:{'|'.join([*cases, *escaped])})"

    return "".join(map(spelled, token))


@cache
def _cases() -> dict[str, list[str]]:
    """Some letters have more than two forms, as the Greek sigma does."""
    return grouped((letter for letter in map(chr, range(0x10000)) if letter.lower() != letter.upper()), str.casefold)


def excerpt(match: re.Match[str]) -> tuple[str, str, str]:
    """The match, between a little of what is around it in its part of the page."""
    text, start, end = match.string, *match.span()
    before, after = text[max(0, start - _BEFORE) : start], text[end : end + _AFTER]
    cut_before, cut_after = start > _BEFORE and "\0" not in before, end + _AFTER < len(text) and "\0" not in after
    return "…" * cut_before + before.rpartition("\0")[2], match[0], after.partition("\0")[0] + "…" * cut_after
