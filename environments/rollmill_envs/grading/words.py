"""Finding required words in the agent's replies."""

import re
import unicodedata
from functools import lru_cache

from rollmill_envs.grading.numerals import LETTER, by_value, in_plain_digits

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


def mentions(text: str, phrase: str) -> bool:
    """Whether `phrase` stands in `text` as whole words, with numbers compared by value.

    A single letter names a choice, so the article "a" and the pronoun "I" are not it.
    """
    if re.fullmatch("[A-Za-z]", phrase.strip()):
        text = _NOT_A_CHOICE.sub(" ", text)
    return _pattern(phrase).search(_normal(text)) is not None


def _normal(text: str) -> str:
    text = unicodedata.normalize("NFKC", in_plain_digits(text)).replace("’", "'").casefold()
    return " ".join(by_value(text).split())


@lru_cache(maxsize=4096)
def _pattern(phrase: str) -> re.Pattern[str]:
    phrase = _normal(phrase)
    before = f"(?<!{LETTER})" if re.match(LETTER, phrase[:1]) else ""
    after = f"(?!{LETTER})" if re.match(LETTER, phrase[-1:]) else ""
    # Digits that are left are part of a name, such as v1.2.
    if phrase[:1].isdigit():
        before += r"(?<!\d\.)"
    if phrase[-1:].isdigit():
        after += r"(?!\.\d)"
    return re.compile(before + re.escape(phrase) + after)
