"""A report for a terminal."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from rollmill.reducer.formats.tables import Column, Table, sections

if TYPE_CHECKING:
    from rollmill.reducer.report import Report

WIDTH = 100
_VERDICT_STYLES = {"better": "bold green", "worse": "bold red"}


def renderable(report: "Report") -> RenderableType:
    return Group(*_parts(report))


def as_text(report: "Report") -> str:
    console = Console(width=WIDTH, color_system=None, force_jupyter=False)
    lines = console.render_lines(renderable(report), pad=False)
    return "\n".join("".join(segment.text for segment in line).rstrip() for line in lines)


def _parts(report: "Report") -> Iterator[RenderableType]:
    if not report.suites:
        yield Text("This run has no arms.")
    for index, section in enumerate(sections(report)):
        yield Text.assemble("\n" * bool(index), (section.heading, "bold"))
        yield from (Text(warning, "yellow") for warning in section.warnings)
        for table in section.tables:
            yield Text(f"\n{table.title}", "bold")
            yield _table(table)
            yield from (Text(footnote, "dim") for footnote in table.footnotes)
        if section.notes:
            yield Text("\n" + "\n".join(f"Note: {note}" for note in section.notes), "dim")


def _table(table: Table) -> RichTable:
    drawn = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0), header_style="")
    for column in table.columns:
        if column.words:
            drawn.add_column(Text(column.heading), overflow="fold")
        else:
            drawn.add_column(Text(_stacked(column)), justify="right", no_wrap=True)
    for *cells, last in table.rows:
        drawn.add_row(*map(Text, cells), Text(last, _VERDICT_STYLES.get(last, "")))
    return drawn


def _stacked(column: Column) -> str:
    """A long heading takes two lines, which leaves the room to arms' names."""
    return (
        column.heading.replace(" ", "\n", 1)
        if len(column.heading) > max(8, *map(len, column.cells))
        else column.heading
    )
