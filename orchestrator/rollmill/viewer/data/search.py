"""Searching transcripts a little at a time, so that no page waits for a large run."""

import json
import re
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc

from rollmill.reducer.estimates import Array
from rollmill.viewer.data.index import Piece, mask

SECONDS_A_PAGE = 0.3
_SYSTEM_PROMPT = r'^\[\{"role": ?"system", ?"content": ?"(?:[^"\\]|\\.)*"'
"""Left out, because every trial of an arm has it."""


class Search:
    def __init__(self, pieces: Sequence[Piece], text: str) -> None:
        self._pieces = iter(pieces)
        self._pattern = "|".join(map(re.escape, _spellings(text)))
        self.hits = np.zeros(sum(piece.rows for piece in pieces), bool)
        self.searched = 0

    @property
    def done(self) -> bool:
        return self.searched == len(self.hits)

    def advance(self) -> None:
        deadline = time.monotonic() + SECONDS_A_PAGE
        for piece in self._pieces:
            self.searched += piece.rows
            transcripts = piece.read(["messages"])["messages"]
            found = np.flatnonzero(self._matches(transcripts))
            spoken = pc.replace_substring_regex(transcripts.take(found), _SYSTEM_PROMPT, "", max_replacements=1)
            self.hits[piece.start + found] = self._matches(spoken)
            if time.monotonic() > deadline:
                return

    def _matches(self, transcripts: Any) -> Array:
        return mask(pc.match_substring_regex(transcripts, self._pattern, ignore_case=True))


def _spellings(text: str) -> set[str]:
    """As transcripts store it: in a JSON string, or in one inside a tool's JSON arguments or result."""

    def escaped(texts: set[str]) -> set[str]:
        return {json.dumps(text, ensure_ascii=ascii_only)[1:-1] for text in texts for ascii_only in (False, True)}

    once = escaped({text})
    return once | escaped(once)
