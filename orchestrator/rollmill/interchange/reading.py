"""Recognising a result file, and reading it."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from rollmill.interchange import automationbench, qitos, tau2_bench, tau_bench, thinkingbox
from rollmill.interchange.common import Result
from rollmill_envs.errors import InputError

_KNOWN = "tau-bench's or tau2-bench's result JSON, ThinkingBox's or rollmill's JSONL, or AutomationBench's export"

# NaN becomes null, which no reward may be.
_decoder = json.JSONDecoder(parse_constant=lambda _: None)


def read_results(path: Path) -> Iterator[Result]:
    try:
        yield from _recognised(path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Name a file with {_KNOWN}.") from error
    except UnicodeError as error:
        raise InputError(f"{path}: is not UTF-8 text. Unpack it, or save it as UTF-8.") from error
    except RecursionError as error:
        raise InputError(f"{path}: is nested too deeply to be {_KNOWN}.") from error
    except ValueError as error:
        raise InputError(f"{path}: {error}.") from error


def _recognised(path: Path) -> Iterator[Result]:
    with path.open(encoding="utf-8-sig") as file:
        lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
        start, first = next(lines, (0, ""))
        if not first:
            raise InputError(f"{path}: is empty.")
        if read_line := _line_reader(first):
            for number, line in chain([(start, first)], lines):
                yield read_line(_parsed(line.rstrip(), path, number), f"{path}, line {number}")
            return
        document = _parsed(first + file.read(), path, start)
    if isinstance(document, list) and document and isinstance(document[0], dict) and "task_id" in document[0]:
        yield from tau_bench.read(document, path)
    elif isinstance(document, dict) and {"meta", "tasks"} <= document.keys():
        yield from automationbench.read(document, path)
    elif isinstance(document, dict) and {"info", "tasks"} <= document.keys():
        yield from tau2_bench.read(document, path)
    elif document != []:
        raise InputError(f"{path}: is not {_KNOWN}.")


def _line_reader(line: str) -> Callable[[Any, str], Result] | None:
    """By a key that each line of the format has."""
    for key, read_line in (("uid", thinkingbox.read_line), ("env", qitos.read_line)):
        with suppress(ValueError):
            if line.lstrip().startswith("{") and f'"{key}"' in line and key in _decoder.decode(line):
                return read_line
    return None


def _parsed(text: str, path: Path, first_line: int) -> Any:
    try:
        return _decoder.decode(text)
    except json.JSONDecodeError as error:
        place = f"{path}, line {first_line + error.lineno - 1}, column {error.colno}"
        raise InputError(f"{place}: {error.msg}. The file must be {_KNOWN}, and not cut short.") from error
