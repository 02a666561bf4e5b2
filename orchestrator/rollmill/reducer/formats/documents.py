"""A report as JSON, CSV, Markdown, LaTeX or HTML. Names stay text in each."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from rollmill.reducer.formats.latex import as_latex
from rollmill.reducer.formats.tables import UNKNOWN, Column, Section
from rollmill.reducer.formats.tables import sections as sections_of
from rollmill.reducer.formats.terminal import styled_lines
from rollmill_envs.errors import InputError
from rollmill_envs.hints import check_choice

if TYPE_CHECKING:
    from rollmill.reducer.report import Report

_COMPARED = ("delta", "p_value", "p_adjusted", "verdict", "detectable")


def as_table(sections: Sequence[Section]) -> str:
    return "\n".join(line for line, _ in styled_lines(sections))


def as_json(report: "Report") -> str:
    return json.dumps(report.to_dict(), indent=2)


def as_csv(report: "Report") -> str:
    """One row for each arm, with its difference from the baseline."""
    data = report.to_dict()
    comparisons = {(found["suite"], found["arm"], found["slice"]): found for found in data["comparisons"]}
    rows = [_flat(arm, comparisons.get((arm["suite"], arm["arm"], arm["slice"]), {})) for arm in data["arms"]]
    return _csv(rows)


def _csv(rows: Sequence[dict[str, Any]]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row))
    return csv_text([names, *([row.get(name) for name in names] for row in rows)]).removesuffix("\n")


def csv_text(rows: Iterable[Sequence[Any]]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and re.match(r"[\t\r]|\s*[=+\-@]", value) else value

    def line(row: Sequence[Any]) -> str:
        text = io.StringIO()
        csv.writer(text).writerow(map(inert, row))  # With "\r\n" as the ending, it quotes both of those.
        return text.getvalue().removesuffix("\r\n") + "\n"

    return "".join(map(line, rows))


def _flat(arm: dict[str, Any], comparison: dict[str, Any]) -> dict[str, Any]:
    row = {name: value for name, value in arm.items() if not isinstance(value, dict) and name != "ci95"}
    row["ci95_low"], row["ci95_high"] = arm["ci95"] or (None, None)
    row |= {name: comparison.get(name) for name in _COMPARED}
    row["delta_ci95_low"], row["delta_ci95_high"] = comparison.get("ci95", (None, None))
    for name, metric in arm["metrics"].items():
        difference = comparison.get("metrics", {}).get(name, {})
        for prefix, found, centre in (
            (f"metric_{name}", metric, "mean"),
            (f"metric_{name}_delta", difference, "delta"),
        ):
            row[prefix] = found.get(centre)
            row[f"{prefix}_ci95_low"], row[f"{prefix}_ci95_high"] = found.get("ci95") or (None, None)
    row["models"] = "; ".join(arm["models"])
    row |= {f"factor_{name}": level for name, level in arm["factors"].items()}
    for curve in ("pass_at_k", "pass_hat_k", "thinkingbox_pass_hat_k", "tasks_at_k"):
        row |= {curve.removesuffix("k") + k: value for k, value in arm[curve].items()}
    failures = arm["failures"]
    counts = {"silent": failures["silent"], **failures["signatures"], **failures["differences"]}
    return row | {f"failures_{name}": count for name, count in counts.items()}


def as_markdown(sections: Sequence[Section]) -> str:
    blocks = []
    for section in sections:
        blocks.append(f"## {_markdown(section.title)}" + "".join(f" ({mark})" for mark in section.marks))
        blocks += [f"> {_markdown(warning)}" for warning in section.warnings]
        for table in section.tables:
            headings = [_markdown(column.heading) for column in table.columns]
            rule = [":--" if column.words else "--:" for column in table.columns]
            rows = [headings, rule, *([_markdown(cell) for cell in row] for row in table.rows)]
            blocks += [f"### {_markdown(table.title)}", "\n".join(f"| {' | '.join(row)} |" for row in rows)]
            blocks += map(_markdown, table.footnotes)
        blocks += [f"Note: {_markdown(note)}" for note in section.notes]
    return "\n\n".join(blocks)


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", text)


def table_as_json(sections: Sequence[Section]) -> str:
    return json.dumps(list(_table_rows(sections)), indent=2)


def table_as_csv(sections: Sequence[Section]) -> str:
    return _csv(list(_table_rows(sections)))


def _table_rows(sections: Sequence[Section]) -> Iterator[dict[str, Any]]:
    def value(column: Column, text: str) -> Any:
        with suppress(ValueError):
            return text if column.words else None if text == UNKNOWN else float(text) if "." in text else int(text)
        return text

    for section in sections:
        for table in section.tables:
            for row in table.rows:
                cells = {column.heading: value(column, text) for column, text in zip(table.columns, row, strict=True)}
                yield {"suite": section.title, **cells, "marks": ", ".join(section.marks)}


def as_html(report: "Report") -> str:
    from rollmill.reducer.html.standalone import html_report

    return html_report(report)


FORMATS = ("table", "json", "csv", "md", "latex", "html")
_OF_THE_WHOLE = {"json": as_json, "csv": as_csv, "html": as_html}
_OF_TABLES = {"table": as_table, "json": table_as_json, "csv": table_as_csv, "md": as_markdown, "latex": as_latex}


def render(report: "Report", format: str, table: str | None) -> str:
    check_choice("format", format, FORMATS)
    if table is None and format in _OF_THE_WHOLE:
        return _OF_THE_WHOLE[format](report)
    if format not in _OF_TABLES:
        raise InputError(f"one table cannot be had as {format}. Choose from: {', '.join(_OF_TABLES)}.")
    return _OF_TABLES[format](sections_of(report, table))
