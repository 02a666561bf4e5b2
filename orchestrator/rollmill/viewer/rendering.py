"""The templates, and what they may call. Whatever they show is escaped."""

import json
import re
import shlex
from importlib.resources import files
from typing import Any

import msgspec
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from rollmill.reducer.formats.tables import SIGNATURES, UNKNOWN, counted, money, number
from rollmill.terminal import duration, plain
from rollmill.viewer.pages.query import LONGEST_SEARCH, link
from rollmill_envs.state.values import MISSING

_LONGEST_TEXT = 50_000


def render(template: str, **values: Any) -> str:
    return _templates.get_template(template).render(values)


def asset(name: str) -> str:
    return (files("rollmill.viewer") / "static" / name).read_text("utf-8")


def _visible(value: Any) -> Any:
    return plain(value) if type(value) is str else value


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


_templates = Environment(
    loader=PackageLoader("rollmill.viewer"),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=_visible,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals |= {
    "link": link,
    "counted": counted,
    "zip": zip,
    "MISSING": MISSING,
    "UNKNOWN": UNKNOWN,
    "SIGNATURES": SIGNATURES,
    "SIGNATURE_OF": {heading: signature for signature, heading in SIGNATURES.items()},
    "LONGEST_SEARCH": LONGEST_SEARCH,
}
_templates.filters |= {
    "marked": _marked,
    "json": _as_json,
    "indented": _indented,
    "money": money,
    "duration": duration,
    "shell": shlex.quote,
    "number": number,
    "words": lambda label: SIGNATURES.get(label) or label.replace("_", " "),
}
