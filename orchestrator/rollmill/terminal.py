"""Text from users, models and servers, made safe to print."""

import re
from datetime import timedelta

# Control characters but for tab and newline, the marks that reorder a line, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """Spell out whatever a terminal would obey. Give the result to rich inside a `Text`, which reads no markup."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def as_argument(location: str) -> str:
    """A path that a command will not take for an option."""
    return f"./{location}" if location.startswith("-") else location


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(min(seconds, 1e12))))


def columns(rows: list[list[str]], text_columns: int) -> str:
    """Align rows that are never cut short: the first `text_columns` to the left, and the rest to the right."""
    rows = [[plain(cell).replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if position < text_columns else cell.rjust(width)
            for position, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    )
