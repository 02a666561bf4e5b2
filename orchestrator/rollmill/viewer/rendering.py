"""The viewer's templates, and what they may call. Whatever they show is escaped."""

import json
import re
import shlex
from typing import Any

import msgspec
from markupsafe import Markup, escape

from rollmill.reducer.formats.tables import SIGNATURES, counted, money
from rollmill.reducer.html.rendering import template_environment
from rollmill.terminal import duration, plain
from rollmill.viewer.pages.query import LONGEST_SEARCH
from rollmill_envs.state.values import MISSING

_LONGEST_TEXT = 50_000


def render(template: str, **values: Any) -> str:
    return _templates.get_template(template).render(values)


def _marked(text: str, search: str = "") -> Markup:
    """A text of any length, with what was searched for marked."""
    rest = f"\n… and {len(text) - _LONGEST_TEXT:,} more characters, in the trial's JSON" * (len(text) > _LONGEST_TEXT)
    text = plain(text[:_LONGEST_TEXT]) + rest
    parts = re.split(f"({re.escape(search)})", text, flags=re.IGNORECASE) if search else [text]
    return Markup().join(Markup("<mark>{}</mark>").format(p) if at % 2 else escape(p) for at, p in enumerate(parts))


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _indented(text: str) -> str:
    """JSON laid out for reading, and any other text as it is."""
    try:
        return msgspec.json.format(text, indent=2) if len(text) <= _LONGEST_TEXT else text
    except (ValueError, RecursionError):
        return text


_templates = template_environment("rollmill.viewer")
_templates.globals |= {
    "counted": counted,
    "zip": zip,
    "MISSING": MISSING,
    "SIGNATURES": SIGNATURES,
    "LONGEST_SEARCH": LONGEST_SEARCH,
}
_templates.filters |= {
    "marked": _marked,
    "json": _as_json,
    "indented": _indented,
    "money": money,
    "duration": duration,
    "shell": shlex.quote,
}
