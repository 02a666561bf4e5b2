"""Finding facts in free text, however they are written: `$1,200.00` says 1200, and `11200` does not."""

import re
from dataclasses import dataclass
from datetime import date

from rollmill_tasks.office.apps.business import Contact
from rollmill_tasks.office.apps.records import Record
from rollmill_tasks.office.apps.workspace import User


class Id(str):
    """A record's id. Its digits alone name it too, as in `ticket #48213`."""

    __slots__ = ()


Fact = float | date | str

MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
_MONTH_NUMBERS = {
    name.lower()[:length]: number for number, name in enumerate(MONTHS, 1) for length in (3, 4, len(name))
}
_MONTH = rf"(?P<month>{'|'.join(_MONTH_NUMBERS)})\b\.?"
# The cents in "$16.20 may take a week" are no day, and nor are the thousands in "for June 12,500".
_DAY = r"(?<!\d[.,])(?<!\$)(?P<day>[0-2]?\d|3[01])(?:st|nd|rd|th)?\b(?![:.]\d|,\d{3}\b)"
_YEAR = r"(?:,? (?P<year>20\d\d)\b)?"
_DATE_FORMS = [
    re.compile(form, re.IGNORECASE)
    for form in (
        r"\b(?P<year>20\d\d)[-/](?P<month>\d\d?)[-/](?P<day>\d\d?)(?!\d)",
        r"\b(?P<month>\d\d?)/(?P<day>\d\d?)/(?P<year>20\d\d)\b",
        r"\b(?P<day>\d\d?)[/.](?P<month>\d\d?)[/.](?P<year>20\d\d)\b",
        rf"\b{_DAY}(?: of)? {_MONTH}{_YEAR}",
        rf"\b{_MONTH} (?:the )?{_DAY}{_YEAR}",
    )
]
_CODE_OR_TIME = re.compile(r"\b[A-Z]+-\d+|\b\d\d?:\d\d")
_NUMBER = re.compile(r"\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?")
_WORD = re.compile(r"[^\W_]+")
TYPOGRAPHY = str.maketrans({"\u2010": "-", "\u2011": "-", "\u2013": "-", "\u00a0": " ", "\u202f": " ", "*": None})


def fact_of(thing: Fact | Record) -> Fact:
    """People are known by name, and other records by id."""
    if isinstance(thing, User | Contact):
        return thing.name
    return Id(thing.id) if isinstance(thing, Record) else thing


def show(fact: Fact) -> str:
    return f"{fact:,.2f}" if isinstance(fact, float) else str(fact)


def numbers_in(text: str) -> list[float]:
    """The amounts in a text, without the digits of its dates, times and ids."""
    for pattern in (*_DATE_FORMS, _CODE_OR_TIME):
        text = pattern.sub(" ", text)
    return [float(number.replace(",", "")) for number in _NUMBER.findall(text)]


def _words(text: str) -> str:
    return f" {' '.join(_WORD.findall(text.casefold()))} "


def _is_day(found: re.Match[str], day: date) -> bool:
    month = _MONTH_NUMBERS.get(found["month"].casefold()) or int(found["month"])
    return (int(found["year"] or day.year), month, int(found["day"])) == (day.year, day.month, day.day)


def mentions(text: str, fact: Fact) -> bool:
    text = text.translate(TYPOGRAPHY)
    if isinstance(fact, Id):
        return f" {fact.rpartition('-')[2]} " in _words(text)
    if isinstance(fact, str):
        return _words(fact) in _words(text)
    if isinstance(fact, date):
        return any(_is_day(found, fact) for form in _DATE_FORMS for found in form.finditer(text.casefold()))
    return any(abs(number - fact) < 0.005 for number in numbers_in(text))


def is_only(text: str, fact: Fact) -> bool:
    """Whether a field holds this one value and no other."""
    if isinstance(fact, str) and "@" in fact:
        return text.strip().casefold() == fact
    if isinstance(fact, str):
        return _words(text).replace(" ", "") == _words(fact).replace(" ", "")
    if isinstance(fact, date):
        days = {found.span() for form in _DATE_FORMS for found in form.finditer(text)}
        return len(days) == 1 and mentions(text, fact)
    return len(numbers_in(text)) == 1 and mentions(text, fact) and text.lstrip().startswith("-") == (fact < 0)


@dataclass(frozen=True, slots=True)
class Wording:
    """What a message must say, and the rival values that it must not hedge with."""

    says: tuple[Fact, ...]
    never: tuple[Fact, ...]

    def problem(self, text: str) -> str | None:
        if missing := [show(fact) for fact in self.says if not mentions(text, fact)]:
            return f"it does not say {', '.join(missing)}"
        if rivals := [show(fact) for fact in self.never if mentions(text, fact)]:
            return f"it also says {', '.join(rivals)}"
        return None
