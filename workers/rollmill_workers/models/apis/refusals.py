"""Reads from a server's refusal which of a request's settings it blames."""

import re
from collections.abc import Collection

from rollmill_workers.models.failures import RejectionError

_OTHER_NAMES = {
    "reasoning_effort": ("reasoning", "effort", "thinking", "output_config"),
    "parallel_tool_calls": ("disable_parallel_tool_use", "tool_choice"),
    "include": ("encrypted content",),
}
_REFUSING = re.compile(
    r"unsupported|n[o']t support|unknown|unrecognized|unexpected|not (permitted|allowed|enabled)|extra_forbidden"
    r"|deprecated|invalid|must|should|only|cannot|range"
)
_CONVERSATION = re.compile(r"\b(messages|tools|input|contents)(\.\d|\[\d|['\"], \d)|invalid schema")
_ECHO = re.compile(r"['\"]input['\"]: [{\[].*", re.DOTALL)
"""A validation error quotes the request, with every setting in it."""
_LIMIT = re.compile(r"max_(\w+_)?tokens")
_UPPER_BOUND = re.compile(
    r"(?:at most|or equal to|<=|\d >|\[1,|between 1 and|maximum value of|greater than \w+ ?=) ?[`'\"]?(\d{1,9})"
)
_TOO_LARGE = re.compile(r"too (large|high|big)|exceed|not be greater|above (the )?max")


def named_by_param(rejection: RejectionError, settings: Collection[str]) -> list[str]:
    """Of `settings`, the one that the error's `param` names. A key of `extra_body` is written `extra_body.KEY`."""
    field = re.split(r"[.\[]", rejection.param.removeprefix("body."))[0]
    return [setting for setting in settings if field in _names(setting)]


def named_in_words(rejection: RejectionError, settings: Collection[str]) -> list[str]:
    """Those of `settings` that the message refuses, in its order."""
    said = _ECHO.sub("", rejection.said).replace("body.", "")
    if not _REFUSING.search(said) or _CONVERSATION.search(said) or re.match("messages|tools|input", rejection.param):
        return []
    found = {
        setting: match.start()
        for setting in settings
        if (match := re.search(rf"(?<![\w.])({'|'.join(map(re.escape, _names(setting)))})\b", said))
    }
    return sorted(found, key=found.__getitem__)


def lower_limit(rejection: RejectionError, limit: int) -> int | None:
    """If the output limit is refused as too large: the most that the server names, or else 0."""
    said = _ECHO.sub("", rejection.said)
    if not _LIMIT.search(f"{rejection.param} {said}"):
        return None
    if bound := _UPPER_BOUND.search(said):
        return int(bound[1]) if 0 < int(bound[1]) < limit else None
    return 0 if _TOO_LARGE.search(said) else None


def _names(setting: str) -> tuple[str, ...]:
    return (setting.removeprefix("extra_body.").lower(), *_OTHER_NAMES.get(setting, ()))
