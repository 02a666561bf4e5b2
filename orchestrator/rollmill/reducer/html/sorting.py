"""The order of a report table's rows, by one of its columns."""

import re

from rollmill.reducer.formats.tables import Table
from rollmill.reducer.layout import natural_key

_NUMBER = re.compile(r"(-?[\d,]*\d(?:\.\d+)?(?:e[-+]\d+)?)(k?)")


def row_order(table: Table, sort: str) -> list[int]:
    """`sort` is a heading, after a minus for descending order. Numbers go by the first that a cell shows."""
    rows, descending = list(range(len(table.lines))), sort.startswith("-")
    column = next((column for column in table.columns if column.heading == sort.removeprefix("-")), None)
    if column is None:
        return rows
    if column.words:
        return sorted(rows, key=lambda row: natural_key(column.cells[row]), reverse=descending)
    found = {row: match for row in rows if (match := _NUMBER.search(column.cells[row]))}
    sizes = {row: float(match[1].replace(",", "")) * (1000 if match[2] else 1) for row, match in found.items()}
    return sorted(sizes, key=sizes.__getitem__, reverse=descending) + [row for row in rows if row not in sizes]
