"""Finding required words in the agent's replies."""

import re
import unicodedata
from functools import cache

from rollmill_envs.grading.numerals import LETTER, UNSPACED, by_value, comma_readings, in_plain_digits

_NEXT_WORD = r"[ \t]+[*_\"'`“$]*(?!(?:{})\b)\w"
_AFTER_NO_ARTICLE = "is|was|and|or|but|because|since|as|for|with|in|of|would|seems|looks|appears|fits|matches|has"
_ARTICLE = _NEXT_WORD.format(_AFTER_NO_ARTICLE)
_NOT_A_CHOICE = re.compile(
    rf"""
    \ba(?={_ARTICLE})
    | (?:^|[.!?:])[^\w\n.!?:]*+A(?={_ARTICLE})            # only a sentence's first word has a capital
    | \bA(?=[ ][A-Z]{{2}})
    | \b[Ii](?={_NEXT_WORD.format("is|or|because|since|seems|fits|matches")})
    | \b[^\W\d]++(?:['’./-][^\W\d]++)+                    # I'd, e.g., N/A, X-ray
    """,
    re.VERBOSE | re.MULTILINE,
)
_VOWEL_POINTS = re.compile(r"[\u05b0-\u05bd\u05c1\u05c2\u064b-\u0652\u0670]")
"""Hebrew and Arabic are written with or without them."""
_OWN_SEPARATOR = re.compile(r"\d,\d\d?(?!\d)|\b0,\d|\b[1-9]\d{0,2}\.\d{3}(?!\d)")
"""A phrase such as 2,5 or 1.500 can be read in two ways, so it is looked for as it is written."""
_ITALICS = re.compile(r"(?<!\w)_([^_\n]+)_(?!\w)")


def mentions(text: str, phrase: str) -> bool:
    """Whether `phrase` stands in `text` as whole words, with numbers compared by value.

    A single letter names a choice, so the article "a" and the pronoun "I" are not it.
    """
    if re.fullmatch("[A-Za-z]", phrase.strip()):
        text = _NOT_A_CHOICE.sub(" ", text)
    text = _plain(text if "_" in phrase else _ITALICS.sub(r"*\1*", text))
    if not _VOWEL_POINTS.search(phrase):
        text = _VOWEL_POINTS.sub("", text)
    if re.fullmatch(rf"[{UNSPACED}\s]+", phrase):  # such as 万元, of which a number would take a part
        return _stands_in(" ".join(text.split()), " ".join(_plain(phrase).split()))
    readings = {text} if _OWN_SEPARATOR.search(phrase) else comma_readings(text)
    wanted = _tokens(_plain(phrase))
    return any(_stands_in(_tokens(reading), wanted) for reading in readings)


def _stands_in(text: str, phrase: str) -> bool:
    inside_a_word, at = _inside_a_word().match, -1
    while (at := text.find(phrase, at + 1)) >= 0:
        if not (inside_a_word(text, at) or inside_a_word(text, at + len(phrase))):
            return True
    return False


@cache
def _inside_a_word() -> re.Pattern[str]:
    """Made at its first use, since that takes 10 ms. `marks` are the accents and vowel signs that `\\w` leaves out."""
    marks = "".join(sign for sign in map(chr, range(0x300, 0x2000)) if unicodedata.category(sign)[0] == "M")
    return re.compile(
        rf"""
        (?<={LETTER}|(?![{UNSPACED}])[{marks}])(?={LETTER})
        | (?=[{marks}])(?![\u0301\u064b-\u0654])           # a stress mark or a case ending makes no other word
        | (?<=\d\.)(?=\d) | (?<=\d)(?=\.\d)               # digits that are left are part of a name, such as v1.2
        """,
        re.VERBOSE,
    )


def _plain(text: str) -> str:
    text = unicodedata.normalize("NFKC", in_plain_digits(text)).replace("’", "'")
    return text.casefold().replace("i\u0307", "i")  # from the Turkish capital


def _tokens(text: str) -> str:
    return " ".join(by_value(text).split())
