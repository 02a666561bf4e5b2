"""A policy's editions: the document, and the notices that amend it or only seem to.

Each rule has a right and a rival reading, and half of the editions give each. All notices share their wording, and any
edition is as likely as another to be in force. So only authors and dates tell which reading to follow.
"""

from collections.abc import Sequence
from datetime import date, timedelta
from typing import NamedTuple

from rollmill_tasks.office.apps.workspace import Document, Mail, Post, User
from rollmill_tasks.office.story.company import company
from rollmill_tasks.office.story.scene import Scene

_NOTICES = {"medium": 5, "hard": 7}
_SUBJECTS = "[{title}|[Amendment|Update|Change|Notice|Please read|New wording]: {title}|About the {title}]"
_OPENINGS = (
    "I [am amending|have revised|am updating|have reworded] the {title}[, with effect from| as of|, starting] {day}.",
    "[From|As of|Starting on|With effect from] {day}, [this is|here is] the [text|wording] in the {title}.",
    "[A change to|An update to|New wording for] the {title}[, effective|, in force from|. Start date:] {day}.",
    "{title}[, from|, as of|: the text that applies from] {day}.",
    "[Heads up|Please note|To all]: {day} is the [start date|first day] for what follows in the {title}.",
)
_ENDINGS = "[|| Everything else in it stands.| The rest is unchanged.| Ask me if this is unclear.| Thanks, all.]"

_ALLOWED = "[is allowed|is permitted|may go ahead|is fine]"
_BARRED = "[is not allowed|is forbidden|must be declined|is ruled out]"


class Rule(NamedTuple):
    right: str
    rival: str


class Edition(NamedTuple):
    record: Document | Mail | Post
    starts: date
    right: tuple[bool, ...]
    """For each rule, whether this edition gives the right reading."""


def permission(s: Scene, topic: str, allowed: bool) -> Rule:
    """A rule on a side request. Its readings differ in one name or date, and never in their words."""
    kind, permits = s.one_of("name", "day", "service"), s.one_of(True, False)
    if kind == "name":
        others = [user.name for user in company().teams[s.department] if user is not s.requester]
        first, second = s.rng.sample(others, 2)
        place = s.one_of(1, -1)
        met, unmet = (" or ".join([name, first][::place]) for name in (s.requester.name, second))
        condition = "[if the request comes from|when it is asked for by|when the requester is] {}"
    else:
        gap, before = timedelta(s.number(3, 60)), s.one_of(True, False)
        pivot = s.today if kind == "day" else s.requester.start_date
        met, unmet = (str(day) for day in (pivot + gap, pivot - gap)[:: 1 if before else -1])
        condition = "[before|earlier than] {}" if before else "[after|later than] {}"
        if kind == "day":
            condition = f"[on any day|if it is asked for] {condition}"
        else:
            condition = f"[if the requester|for a requester who] [joined the company|started here] {condition}"
            s.look(User, email=s.requester.email)
    verdict, otherwise = (_ALLOWED, _BARRED) if permits else (_BARRED, _ALLOWED)
    text = s.vary(f"{topic} {verdict} {condition}[; otherwise it|. If not, it|, and in other cases it] {otherwise}.")
    right, rival = (met, unmet) if permits == allowed else (unmet, met)
    return Rule(text.format(right), text.format(rival))


def publish(s: Scene, title: str, body: str, rules: Sequence[Rule]) -> list[Edition]:
    """Write the editions, oldest first. The first rule fills any `{rule}` in the body, and the others follow it."""
    owner, *others = s.shuffled(user for user in company().teams[s.department] if user is not s.requester)
    body = s.vary(body)

    def document(title: str, folder: str, right: tuple[bool, ...], days_ago: int) -> Edition:
        readings = _readings(rules, right)
        text = body.replace("{rule}", readings.pop(0)) if "{rule}" in body else body
        paragraphs = [text, *s.shuffled(readings), f"Owner: {owner.name} ({owner.email})"]
        return Edition(s.document(title, "\n\n".join(paragraphs), owner, folder, days_ago), s.day(-days_ago), right)

    if s.difficulty == "easy":
        archived = document(f"{title} (superseded)", "Archive", (False,) * len(rules), 300)
        return [archived, document(title, "Policies", (True,) * len(rules), s.number(10, 40))]

    count = _NOTICES[s.difficulty]
    in_force = s.number(0, count)
    columns = [s.shuffled(index < count // 2 for index in range(count)) for _ in rules]
    rights = list(zip(*columns, strict=True))
    rights.insert(in_force, (True,) * len(rules))

    editions = [document(title, "Policies", rights[0], s.number(200, 300))]
    # All are older than the events that a story is about, and each starts before the next is sent.
    for place, age in enumerate(sorted(s.rng.sample(range(70, 190, 6), count), reverse=True), 1):
        valid = place == in_force or (place < in_force and s.one_of(True, False))
        flaw = None if valid else s.one_of("author", "date")
        author = s.one_of(*others) if flaw == "author" else owner
        starts = s.day(s.number(45, 120) if flaw == "date" else s.number(0, 5) - age)
        opening = s.vary(s.one_of(*_OPENINGS)).format(title=title, day=starts)
        text = " ".join([opening, *s.shuffled(_readings(rules, rights[place]))]) + s.vary(_ENDINGS)
        if s.one_of("chat", "mail") == "chat":
            notice: Post | Mail = s.chat("announcements", author, text, age)
        else:
            notice = s.inbox(author, s.vary(_SUBJECTS).format(title=title), text, age)
        editions.append(Edition(notice, starts, rights[place]))
    return editions


def _readings(rules: Sequence[Rule], right: Sequence[bool]) -> list[str]:
    return [rule.right if is_right else rule.rival for rule, is_right in zip(rules, right, strict=True)]
