"""The viewer's templates, and what they may call. Whatever they show is escaped."""

from typing import Any

import msgspec

from rollmill.reducer.formats.tables import SIGNATURES, money
from rollmill.reducer.html.rendering import template_environment
from rollmill.reducer.remarks import crash_advice
from rollmill.terminal import counted, duration
from rollmill.viewer.data.bounds import METRIC_FORMAT, bounds_in
from rollmill.viewer.evidence.texts import as_json
from rollmill.viewer.evidence.turns import SIDE_CALL
from rollmill.viewer.marking import finished, shown
from rollmill.viewer.pages.query import LONGEST_SEARCH
from rollmill_envs.state.values import MISSING
from rollmill_workers.trial.anatomy import CUT_OFF

_LONGEST_JSON = 50_000


def render(template: str, phrase: str = "", /, **values: Any) -> str:
    return finished(_templates.get_template(template).render(values), phrase)


def _indented(text: str) -> str:
    """JSON laid out for reading, and any other text as it is."""
    try:
        return msgspec.json.format(text, indent=2) if len(text) <= _LONGEST_JSON else text
    except (ValueError, RecursionError):
        return text


_templates = template_environment("rollmill.viewer")
_templates.globals |= {
    "counted": counted,
    "zip": zip,
    "bounds_in": bounds_in,
    "crash_advice": crash_advice,
    "CUT_OFF": CUT_OFF,
    "METRIC_FORMAT": METRIC_FORMAT,
    "MISSING": MISSING,
    "SIDE_CALL": SIDE_CALL,
    "SIGNATURES": SIGNATURES,
    "LONGEST_SEARCH": LONGEST_SEARCH,
}
_templates.filters |= {"shown": shown, "json": as_json, "indented": _indented, "money": money, "duration": duration}
