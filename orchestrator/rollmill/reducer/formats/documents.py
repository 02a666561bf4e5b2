"""A report as JSON, CSV, Markdown, LaTeX or HTML. Names stay text in each."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from rollmill.reducer.formats.tables import Table, sections
from rollmill.reducer.formats.terminal import styled_lines

if TYPE_CHECKING:
    from rollmill.reducer.report import Report

_COMPARED = ("delta", "p_value", "p_adjusted", "verdict", "detectable")
_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "|": r"\textbar{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        # After a row's end, these would be read as its arguments.
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
    }
)


def as_table(report: "Report") -> str:
    return "\n".join(line for line, _ in styled_lines(report))


def as_json(report: "Report") -> str:
    return json.dumps(report.to_dict(), indent=2)


def as_csv(report: "Report") -> str:
    """One row for each arm, with its difference from the baseline."""
    data = report.to_dict()
    comparisons = {(found["suite"], found["arm"], found["slice"]): found for found in data["comparisons"]}
    rows = [_flat(arm, comparisons.get((arm["suite"], arm["arm"], arm["slice"]), {})) for arm in data["arms"]]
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


def as_markdown(report: "Report") -> str:
    blocks = []
    for section in sections(report):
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


def as_latex(report: "Report") -> str:
    """Each table is a float that can be pasted alone, so each caption carries the marks."""
    lines = [r"% Needs \usepackage{booktabs}."]
    for section in sections(report):
        for index, table in enumerate(section.tables):
            remarks = [*table.footnotes, *([] if index else [*section.warnings, *section.notes])]
            lines += _latex_table(table, " ".join([f"{section.heading}: {table.title}.", *remarks]))
    return "\n".join(lines)


def _latex_table(table: Table, caption: str) -> Iterator[str]:
    def row(cells: Iterable[str]) -> str:
        return " & ".join(cell.translate(_LATEX) for cell in cells) + r" \\"

    alignment = "".join("l" if column.words else "r" for column in table.columns)
    yield from ("", r"\begin{table}[htbp]", r"\centering\small", rf"\caption{{{caption.translate(_LATEX)}}}")
    yield from (rf"\begin{{tabular}}{{{alignment}}}", r"\toprule")
    yield from (row(column.heading for column in table.columns), r"\midrule", *map(row, table.rows))
    yield from (r"\bottomrule", r"\end{tabular}", r"\end{table}")


def as_html(report: "Report") -> str:
    from rollmill.reducer.html.standalone import html_report

    return html_report(report)


FORMATS: dict[str, Callable[["Report"], str]] = {
    "table": as_table,
    "json": as_json,
    "csv": as_csv,
    "md": as_markdown,
    "latex": as_latex,
    "html": as_html,
}
