"""Searching transcripts a little at a time, so that no page waits for a large run."""

import json
import re
import time
from collections.abc import Sequence

import numpy as np
import pyarrow.compute as pc

from rollmill.viewer.data.index import Piece, mask

SECONDS_A_PAGE = 0.4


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
            found = pc.match_substring_regex(piece.read(["messages"])["messages"], self._pattern, ignore_case=True)
            self.hits[piece.start : piece.start + piece.rows] = mask(found)
            if time.monotonic() > deadline:
                return


def _spellings(text: str) -> set[str]:
    """As transcripts store it: in a JSON string, or in one inside a tool's JSON arguments or result."""

    def escaped(texts: set[str]) -> set[str]:
        return {json.dumps(text, ensure_ascii=ascii_only)[1:-1] for text in texts for ascii_only in (False, True)}

    once = escaped({text})
    return once | escaped(once)
