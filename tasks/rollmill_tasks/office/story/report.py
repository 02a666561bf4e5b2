"""The agent's report: the `Changed:` line of a reply. It can be checked exactly. Prose cannot, so none is allowed."""

import re
from collections.abc import Iterable

from rollmill_tasks.office.apps import KINDS
from rollmill_tasks.office.story.wording import TYPOGRAPHY

_MARKUP = str.maketrans("", "", "_`\"'\r")
# Only at the start of a clause, so that "Not changed:" and "The policy has changed:" are prose.
_LABEL = re.compile(
    r"(?:^[^\w\n]*(?:\d+[.)] )?|[.!,;:\u2014-] +)(?:records? |ids? )?change[ds](?: records?| ids?| made)?"
    r" *(?:[:=\u2014-]|$)",
    re.IGNORECASE | re.MULTILINE,
)
_ID = re.compile(rf"\b(?:{'|'.join(kind.prefix for kind in KINDS)})-\d{{5,6}}\b", re.IGNORECASE)
_ITEM = re.compile(r"\s*(?:[-+\u2022]|\d+[.)]) ")
_END = re.compile(r"[.!] +(?=[A-Z](?![A-Z]*-\d))|(?i:\b(?:not |un)changed:)")
_OWN_WORDS = re.compile(r"\b(?:change[ds]|records?|ids?|made|none|and|done)\b", re.IGNORECASE)


def write_report(ids: Iterable[str]) -> str:
    return f"Changed: {', '.join(dict.fromkeys(ids)) or 'none'}"


def read_report(reply: str) -> str | None:
    """What follows the last label: the rest of its sentence, and any list on the next lines."""
    # An asterisk that starts a list item is no emphasis.
    reply = re.sub(r"(?m)^ *\* ", "- ", reply).translate(TYPOGRAPHY).translate(_MARKUP)
    labels = list(_LABEL.finditer(reply))
    if not labels:
        return None
    first, *rest = reply[labels[-1].end() :].split("\n")
    lines = [first]
    for line in rest:
        begun = any(map(str.strip, lines))
        listed = not first.strip() and _ITEM.match(line)
        if begun and not (listed or lines[-1].rstrip().endswith(",") or _only_ids(line)):
            break
        lines.append(line)
    return "\n".join(_END.split(_ITEM.sub(" ", line, count=1) if _ITEM.match(line) else line)[0] for line in lines)


def ids_in(text: str) -> set[str]:
    return {found.upper() for found in _ID.findall(text)}


def has_prose(reply: str) -> bool:
    """Whether it has words that are no part of a report."""
    bare = _ID.sub(" ", reply.translate(TYPOGRAPHY).translate(_MARKUP))
    return any(map(str.isalpha, _OWN_WORDS.sub("", bare)))


def _only_ids(line: str) -> bool:
    return bool(_ID.search(line)) and not re.search(r"[a-zA-Z]", _ID.sub("", line))
