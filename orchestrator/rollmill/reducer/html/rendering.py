"""The report's templates, and what they may call. Whatever they show is escaped."""

from importlib.resources import files
from typing import Any
from urllib.parse import urlencode

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from rollmill.reducer.formats.tables import SIGNATURES, UNKNOWN, number
from rollmill.reducer.html.sorting import row_order
from rollmill.terminal import plain

_PACKAGE = "rollmill.reducer.html"


def template_environment(*packages: str) -> Environment:
    """The report's templates, and those of any other packages."""
    templates = Environment(
        loader=ChoiceLoader([PackageLoader(package) for package in (_PACKAGE, *packages)]),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.globals |= {
        "link": link,
        "row_order": row_order,
        "UNKNOWN": UNKNOWN,
        "SIGNATURE_OF": {heading: signature for signature, heading in SIGNATURES.items()},
    }
    templates.filters |= {"number": number, "words": lambda label: SIGNATURES.get(label) or label.replace("_", " ")}
    return templates


def asset(name: str) -> str:
    return (files(_PACKAGE) / "static" / name).read_text("utf-8")


def link(path: str, /, **values: Any) -> str:
    """Relative, since the viewer's pages lie under its token."""
    query = urlencode({name: value for name, value in values.items() if value not in (None, "", [])}, doseq=True)
    return f".{path}?{query}" if query else f".{path}"


def _visible(value: Any) -> Any:
    return plain(value) if type(value) is str else value
