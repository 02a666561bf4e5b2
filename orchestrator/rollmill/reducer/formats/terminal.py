"""A report for a terminal. Names are never cut or folded, so they can be copied into a command."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from itertools import takewhile

from rich.cells import cell_len

from rollmill.reducer.formats.tables import Column, Section, Table

WIDTH = 100
_GAP = "  "
_VERDICT_STYLES = {"better": "green", "worse": "red"}


def styled_lines(sections: Sequence[Section], width: int = WIDTH) -> Iterator[tuple[str, str]]:
    """Each line with the name of its style in rich."""

    def wrapped(paragraphs: Sequence[str], style: str) -> Iterator[tuple[str, str]]:
        for paragraph in paragraphs:
            yield from ((line, style) for line in _wrap(paragraph, width))

    for index, section in enumerate(sections):
        yield from [("", "")] * bool(index)
        yield from wrapped([section.heading], "bold")
        yield from wrapped(section.warnings, "yellow")
        for table in section.tables:
            yield "", ""
            yield from wrapped([table.title], "bold")
            yield from _table(table, width)
            yield from wrapped(table.footnotes, "dim")
        yield from [("", "")] * bool(section.notes)
        yield from wrapped([f"Note: {note}" for note in section.notes], "dim")


def _wrap(paragraph: str, width: int) -> list[str]:
    """A command at the end stays on one line, to be copied."""
    text, *command = re.split(r" (?=`rollmill .*`$)", paragraph, maxsplit=1)
    return textwrap.wrap(text, width, break_on_hyphens=False) + command


def padded(text: str, width: int, left: bool = True) -> str:
    space = " " * (width - cell_len(text))
    return text + space if left else space + text


def _table(table: Table, width: int) -> Iterator[tuple[str, str]]:
    """A name that does not fit beside its numbers goes on the line above them."""
    leading = [_aligned(column) for column in takewhile(lambda column: column.words, table.columns)]
    others = [_aligned(column) for column in table.columns[len(leading) :]]
    names = [_GAP.join(parts).rstrip() for parts in zip(*leading, strict=True)]
    rests = ["".join(_GAP + column[row] for column in others) for row in range(len(names))]
    room = max(min(max(map(cell_len, names)), width - cell_len(rests[0])), cell_len(names[1]))
    for row, (name, rest) in enumerate(zip(names, rests, strict=True)):
        style = _VERDICT_STYLES.get(rest.rstrip().rpartition(_GAP)[2], "")
        if row == 2:
            yield "-" * (room + cell_len(rest)), "dim"
        if cell_len(name) > room:
            yield from ((name[start : start + width], style) for start in range(0, len(name), width))
            name = ""
        if line := (padded(name, room) + rest).rstrip():
            yield line, style


def _aligned(column: Column) -> list[str]:
    heading = column.two_line_heading
    width = max(map(cell_len, [*heading, *column.cells]))
    return [padded(text, width, left=column.words) for text in [*heading, *column.cells]]
