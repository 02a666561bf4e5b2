"""A metric's filter, such as `7` or `>0.5 <=2`."""

import operator
import re

import numpy as np

from rollmill.reducer.estimates import Array

METRIC_FORMAT = ",.6g"
_COMPARISONS = {
    "<=": operator.le,
    ">=": operator.ge,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
    "=": operator.eq,
}
_BOUND = re.compile(r"(<=|>=|!=|<|>|=|)\s*([^\s,<>=!]+)[\s,]*")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")


def bounds_in(text: str) -> list[tuple[str, float]] | None:
    """None if it is mistyped."""
    text = _THOUSANDS.sub("", text.strip())
    try:
        return None if _BOUND.sub("", text) else [(sign or "=", float(bound)) for sign, bound in _BOUND.findall(text)]
    except ValueError:
        return None


def within(values: Array, text: str) -> Array:
    """A value that pages show as the bound counts as equal to it. NaN is no value."""
    bounds = bounds_in(text)
    kept: Array = ~np.isnan(values) & (bounds is not None)
    for sign, bound in bounds or ():
        near = np.unique(values[np.isclose(values, bound, rtol=1e-5, atol=0)])
        same = [value for value in near if float(format(value, METRIC_FORMAT).replace(",", "")) == bound]
        kept &= _COMPARISONS[sign](np.where(np.isin(values, same), bound, values), bound)
    return kept
