"""Searching transcripts a little at a time, so that no page waits for a large run."""

import json
import re
import time

import numpy as np

from rollmill.viewer.data.index import Index

SECONDS_A_PAGE = 0.3
_SYSTEM_PROMPT = r'^\[\{"role": ?"system", ?"content": ?"(?:[^"\\]|\\.)*"'
"""Left out, because every trial of an arm has it."""
_MATCHES = """
    SELECT position FROM source.{table}
    WHERE position >= $1 AND position < $2
    AND if(regexp_matches(messages, $3, 'i'), regexp_matches(regexp_replace(messages, $4, ''), $3, 'i'), false)
"""


class Search:
    def __init__(self, index: Index, text: str) -> None:
        self._row_groups = (
            (table, rows) for table in index.stored_tables for rows in table.tables.sources[table.name].row_groups
        )
        self._pattern = "|".join(map(re.escape, _spellings(text)))
        self.hits = np.zeros(len(index.table), bool)
        self.searched = 0

    @property
    def done(self) -> bool:
        return self.searched == len(self.hits)

    def advance(self) -> None:
        deadline = time.monotonic() + SECONDS_A_PAGE
        for (tables, name, start, stored), rows in self._row_groups:
            own = np.flatnonzero((stored >= rows.start) & (stored < rows.stop))
            self.searched += len(own)
            found = tables.rows(_MATCHES.format(table=name), [rows.start, rows.stop, self._pattern, _SYSTEM_PROMPT])
            self.hits[start + own] = np.isin(stored[own], [row["position"] for row in found])
            if time.monotonic() > deadline:
                return


def _spellings(text: str) -> set[str]:
    """As transcripts store it: in a JSON string, or in one inside a tool's JSON arguments or result."""

    def escaped(texts: set[str]) -> set[str]:
        return {json.dumps(text, ensure_ascii=ascii_only)[1:-1] for text in texts for ascii_only in (False, True)}

    once = escaped({text})
    return once | escaped(once)
