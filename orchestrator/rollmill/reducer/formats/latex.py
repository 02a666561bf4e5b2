"""A report as LaTeX floats that fit a paper's text width. They need only booktabs, so widths are estimated here."""

import re
from collections.abc import Iterator, Sequence
from math import ceil, inf
from typing import NamedTuple

from rollmill.reducer.formats.tables import Column, Section, Table, stems

_WIDTH_PT = 5.5 * 72.27
_GAP_PT = 8
_SIZES_PT = (9, 8)
_LEAST_WRAPPED_EM = 9
_LINES_IN_A_FLOAT = 36
_FOLDERS = re.compile(r"""(?<![^\s'"(=`])(?:~?/|(?:s3|gs|file)://+)(?:[^\s/,;']+(?: [^\s/,;'.]+){0,2}/)*(?=[\w.])""")
"""Of an absolute path, all but its last part."""
_STRETCHING_GAP = r"\hspace{0pt plus 1pt}"
"""A caption is justified, which a line of one word can be only with this in it."""
_WIDTHS_EM = {
    character: width
    for characters, width in (
        ("il.,:;!|'[]", 0.30),
        (" -fjtrsI()", 0.43),
        ("0123456789$/*^_acegoz", 0.54),
        ("bdhknpquvxy", 0.60),
        ("+=<>ABCDEFGHJKLNOPQRSTUVXYZw", 0.84),
        ("m%", 0.89),
    )
    for character in characters
}
"""At least those of Computer Modern at these sizes, which is wider than Times. Anything else counts as 1.1."""
_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "`": r"\textasciigrave{}",
        "|": r"\textbar{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        # After a row's end, these would be read as its arguments.
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
    }
)


class _Layout(NamedTuple):
    """Some of a table's columns, side by side."""

    columns: list[Column]
    size_pt: int
    wrapped_pt: list[float | None]
    """The width of each column that has to wrap."""

    def lines(self, row: int) -> int:
        cells = zip(self.columns, self.wrapped_pt, strict=True)
        return max(ceil(1.2 * _em(one.cells[row]) * self.size_pt / width) if width else 1 for one, width in cells)


def as_latex(sections: Sequence[Section]) -> str:
    """Each table is a float that can be pasted alone, so each caption carries the marks."""
    lines = [r"% Needs \usepackage{booktabs}."]
    for section, slug in zip(sections, stems(sections), strict=True):
        for index, table in enumerate(section.tables):
            notes = [*table.footnotes, *([] if index else map(_for_readers, [*section.warnings, *section.notes]))]
            lines += _floats(table, f"{section.heading}: {table.title}", f"tab:{slug}-{table.kind}", notes)
    return "\n".join(lines)


def _for_readers(note: str) -> str:
    """Without the commands and the folders of the author's machine. The first sentence says what the matter is."""
    first, *rest = re.split(r"(?<=\.) (?=[A-Z`])", note)
    return _FOLDERS.sub("", " ".join([first, *(sentence for sentence in rest if "`rollmill " not in sentence)]))


def _floats(table: Table, caption: str, label: str, notes: list[str]) -> Iterator[str]:
    layouts = list(_layouts(table.columns))
    pages: list[list[int]] = [[]]
    used = sum(ceil(_em(note) * _SIZES_PT[-1] / _WIDTH_PT) for note in notes)
    for row in range(len(table.lines)):
        lines = sum(layout.lines(row) for layout in layouts)
        if pages[-1] and used + lines > _LINES_IN_A_FLOAT:
            pages.append([])
            used = 0
        pages[-1].append(row)
        used += lines
    for number, rows in enumerate(pages, 1):
        yield from ("", r"\begin{table}[htbp]", r"\centering\sloppy")
        yield rf"\caption{{{_text(caption, 14, _STRETCHING_GAP)}{' (continued)' * (number > 1)}.}}"
        yield rf"\label{{{label}{f'-{number}' * (number > 1)}}}"
        yield rf"\setlength{{\tabcolsep}}{{{_GAP_PT / 2:g}pt}}"
        for layout in layouts:
            yield from _tabular(layout, rows)
        if notes and number == 1:
            yield rf"\raggedright{_font(_SIZES_PT[-1])}"
            yield from (rf"{_text(note, 20)}\par" for note in notes)
        yield r"\end{table}"


def _layouts(columns: list[Column]) -> Iterator[_Layout]:
    """Columns that do not fit go in a further tabular, which repeats the names."""
    first = next(at for at, column in enumerate(columns) if not column.words)
    names, rest = columns[:first], columns[first:]
    while True:
        count = next((n for n in range(len(rest), 0, -1) if _fitted([*names, *rest[:n]])), 1)
        shown = [*names, *rest[:count]]
        yield _fitted(shown) or _Layout(shown, _SIZES_PT[-1], [None] * len(shown))
        if not (rest := rest[count:]):
            return


def _fitted(columns: list[Column]) -> _Layout | None:
    """In the larger type if nothing then wraps. Otherwise the widest columns of words share the room that is left."""
    widths = [max(map(_em, [*column.cells, *column.two_line_heading])) for column in columns]
    room = _WIDTH_PT - _GAP_PT * (len(columns) - 1)
    for size in _SIZES_PT:
        if sum(widths) * size <= room:
            return _Layout(columns, size, [None] * len(columns))
    words = sorted(width for column, width in zip(columns, widths, strict=True) if column.words)
    left = room / size - (sum(widths) - sum(words))
    most = max((left - sum(words[:narrow])) / (len(words) - narrow) for narrow in range(len(words)))
    wrapped = [most * size if one.words and width > most else None for one, width in zip(columns, widths, strict=True)]
    return _Layout(columns, size, wrapped) if most >= _LEAST_WRAPPED_EM else None


def _tabular(layout: _Layout, rows: Sequence[int]) -> Iterator[str]:
    def cell(column: Column, width: float | None, text: str) -> str:
        if width:
            return rf"\parbox[t]{{{int(width)}pt}}{{\raggedright\strut {_text(text, width / layout.size_pt)}\strut}}"
        return _text(text) if column.words else _number(text)

    def line(cells: Sequence[str]) -> str:
        return " & ".join(cells) + r" \\"

    columns = list(zip(layout.columns, layout.wrapped_pt, strict=True))
    alignment = "".join("l" if column.words else "r" for column in layout.columns)
    yield from (_font(layout.size_pt), rf"\begin{{tabular}}{{@{{}}{alignment}@{{}}}}", r"\toprule")
    for part in filter(any, zip(*(column.two_line_heading for column in layout.columns), strict=True)):
        yield line([cell(column, width, text) for (column, width), text in zip(columns, part, strict=True)])
    yield r"\midrule"
    yield from (line([cell(column, width, column.cells[row]) for column, width in columns]) for row in rows)
    yield from (r"\bottomrule", r"\end{tabular}\par\smallskip")


def _font(size_pt: int) -> str:
    return rf"\fontsize{{{size_pt}}}{{{size_pt + 2}}}\selectfont"


def _em(text: str) -> float:
    # A dash among digits is set as a minus sign, or as a range's.
    return sum(_WIDTHS_EM.get(character, 1.1) for character in text) + 0.41 * len(re.findall(r"-\d", text))


def _number(text: str) -> str:
    ranges = re.sub(r"(?<=\d)-(?=\d)|^-$", "--", text.translate(_ESCAPES))
    return re.sub(r"(?<!-)-(?=\d)", "$-$", ranges)


def _text(text: str, room_em: float = inf, gap: str = r"\allowbreak{}") -> str:
    """A word that is wider than `room_em` may break after its punctuation, and a piece that still is anywhere."""

    def parts(word: str) -> Iterator[str]:
        for piece in re.split(r"(?<=[,=/_:-])(?=.)", word) if _em(word) > room_em else [word]:
            yield from re.findall(".{1,4}", piece) if _em(piece) > room_em else [piece]

    words = (gap.join(part.translate(_ESCAPES) for part in parts(word)) for word in text.split(" "))
    return re.sub(r"-(?=-)", "-{}", " ".join(words))
