"""Leaving out the middle of a long output."""

import re

_LEFT_OUT = "\n[... left out ...]\n"
_CUT_WORD = re.compile(r"\S{1,256}")
"""It may be a part of a secret that is too short for the filter to know."""


def joined(start: str, end: str) -> str:
    before, after = (found.end() if (found := _CUT_WORD.match(side)) else 0 for side in (start[:-257:-1], end))
    return start[: len(start) - before] + _LEFT_OUT + end[after:]


def shortened(text: str, chars: int) -> str:
    return text if len(text) <= chars else joined(text[: chars // 2], text[-(chars // 2) :])
