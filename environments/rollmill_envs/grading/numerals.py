"""Reading the numbers in a text, so that two spellings of one value compare equal and no part of a number does."""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction

UNSPACED = r"\u0e00-\u109f\u1780-\u17ff\u2e80-\u9fff\uac00-\ud7af"
"""The scripts of East and Southeast Asia run words together, so their letters are no evidence of a longer word."""
LETTER = rf"[^\W{UNSPACED}]"

_POWERS = {
    "thousandths": -3, "hundredths": -2, "tenths": -1, "hundred": 2, "thousand": 3, "k": 3, "lakh": 5,
    "million": 6, "m": 6, "crore": 7, "billion": 9, "bn": 9, "b": 9, "trillion": 12,
    "百": 2, "백": 2, "千": 3, "천": 3, "万": 4, "萬": 4, "만": 4, "亿": 8, "億": 8, "억": 8,
}  # fmt: skip
_SCALE_WORDS = "|".join(word for word in _POWERS if len(word) > 1)
_SCALE_SIGN = "(?:[千百천백]?[万萬亿億만억](?![큼약博圣]))"
"""The smaller signs alone begin too many words, such as kilogram."""
_UNITS = "[kmc]?g|lbs?|oz|[kcm]m|mi|ft|[mk]ph|ml|h|hrs?|mins?|m?s|secs?|[ap]m|[kmgt]b|usd|eur|x|st|nd|rd|th"
_NUMBER = re.compile(
    rf"""
    (?=[-$€£¥₹.\dmn])
    (?P<minus>
        (?<!{LETTER})(?<![-)\]%°])-\**                    # after a word or a number it is a hyphen
        | (?<!\d[ ])(?<!{LETTER})(?:minus|negative)[ ]\**
    )?
    (?P<currency>[$€£¥₹][ ]?(?P<inner_minus>-)?)?
    (?<!{LETTER})(?<!\d\.)
    (?>
        (?P<name>
            \d++(?:\.\d++){{2,}} | \d\d?:(?!00)\d\d(?!\d) | 0\d++(?!\.\d)           # 1.10.2, 5:30, 007
            | \d++(?:{_SCALE_SIGN}++(?:\d++|[ ]\d++(?=[천백만])))++                # 5万3000
        )
        | (?<![/$€£¥₹])(?!\d++\.\d++/(?:5|10|100)\b)                  # not $29/30 days, nor a rating
          (?:(?P<whole>\d++)[ ](?:and[ ])?)?
          (?P<above>\d++(?:,\d{{3}}){{0,9}}+(?:\.\d++)?+)[ ]?[/⁄][ ]?
          (?P<below>[1-9]\d*+(?:,\d{{3}})*+(?:\.\d++)?+)(?!/\d)
        | (?P<digits>
            (?:(?<!\d,)\d{{1,3}}(?:(?:,\d\d)*,\d{{3}})++(?!,?\d) | \d++)(?:\.\d++)?
            | (?<!\.)\.\d++
          )
          (?:(?:e|[ ]?[x×*][ ]?10\^)(?P<exponent>[-+]?\d{{1,3}})(?!\d) | (?P<power>\^-?\d++))?
          (?P<half>[ ]and[ ]a[ ]half\b)?
    )
    (?P<scale>(?:[ -]?(?:{_SCALE_WORDS})\b | k\b | (?:[ ](?![천백만억]))?{_SCALE_SIGN} | (?(currency)[mb]\b|(?!)))*+)
    (?:(?P<unit>{_UNITS})\b | (?!{LETTER}))
    """,
    re.VERBOSE,
)
_GROUPED = re.compile(r"(?<![\d.,])\d{1,3}(?:(?:[ \u00a0\u2009\u202f'’_]|\{,\}|,\\!|\\,)\d{3})++(?!\d)")
_DECIMAL_COMMA = re.compile(
    rf"""
    (?<![\w.])(?<!\w,)
    (?:
        (?P<surely>\d{{1,3}}(?:\.\d{{3}})++,\d\d? | 0,\d{{3,}} | \d++,\d\d?(?=[ ]?(?:[%€°]|(?:{_UNITS})\b)))
        | \d++,\d\d?
    )
    (?![\d)\]}}] | [.,]\d | \\[)\]}}r])                 # not in a list such as 1,2,3 or (1,2)
    """,
    re.ASCII | re.VERBOSE,
)
_GROUPED_AFTER_A_SIGN = re.compile(rf"({_SCALE_SIGN} ?\d),(?=\d{{3}}(?!\d))")
_LATEX_FRACTION = re.compile(r"(-?)\\[dt]?frac\{(-?[\d.,]+)\}\{([\d.,]+)\}")
_LATEX_POWER = re.compile(r"\^\{(-?\d+)\}")
_SMALL_DIGITS = re.compile(r"[¼-¾⅐-⅞]|(?<=\d)⁻?[⁰¹²³⁴-⁹]+")


def in_plain_digits(text: str) -> str:
    """Without the LaTeX and the typography of numbers. It comes before NFKC, which would make 5² into 52."""
    text = _GROUPED.sub(_ungrouped, text)
    if "\\" in text or "^" in text:
        text = _LATEX_POWER.sub(r"^\1", _LATEX_FRACTION.sub(r" \1\2/\3", text))
        text = text.replace("\\$", "$").replace("\\%", "%").replace("\\times", "×").replace("\\cdot", "×")
    if not text.isascii():
        text = re.sub("[−‐-–]", "-", _SMALL_DIGITS.sub(_full_size, text))
        text = _GROUPED_AFTER_A_SIGN.sub(r"\1", text)
    return text


def comma_readings(text: str) -> set[str]:
    """With decimal commas as points. A bare 2,5 may also be two numbers, so it gives a second reading."""

    def pointed(number: re.Match[str]) -> str:
        return number[0].replace(".", "").replace(",", ".")

    def if_sure(number: re.Match[str]) -> str:
        return pointed(number) if number["surely"] else number[0]

    return {_DECIMAL_COMMA.sub(pointed, text), _DECIMAL_COMMA.sub(if_sure, text)}


def by_value(text: str) -> str:
    """Text in lower case, with each number replaced by a token that is the same for equal values."""
    return _NUMBER.sub(_token, text)


def _ungrouped(number: re.Match[str]) -> str:
    """A plain space may also stand between two numbers, but the second would not start with 0."""
    return number[0] if " " in number[0] and " 0" not in number[0] else re.sub(r"\D", "", number[0])


def _full_size(digits: re.Match[str]) -> str:
    plain = unicodedata.normalize("NFKC", digits[0])
    return f" {plain}" if "⁄" in plain else f"^{plain}"


def _token(number: re.Match[str]) -> str:
    sign = -1 if number["minus"] or number["inner_minus"] else 1
    if number["name"]:
        spelling = "-" * (sign < 0) + number["name"] + number["scale"]
    else:
        value = sign * _magnitude(number)
        # In hexadecimal, since Python refuses to write very long integers in decimal.
        spelling = f"{value.numerator:x}/{value.denominator:x}{number['power'] or ''}"
        if number["below"] and value.denominator == 1 and not number["scale"]:  # 6/3 is a date, a score or a sum
            spelling += f"/{number['below']}"
    unit = f" {number['unit']}" if number["unit"] else ""
    # Its digits are hidden from a phrase's words, as characters of private use.
    return f"{(number['currency'] or '')[:1]}\0{''.join(chr(0xE000 + byte) for byte in spelling.encode())}\1{unit}"


def _magnitude(number: re.Match[str]) -> Fraction:
    def read(group: str) -> Fraction:
        return Fraction(Decimal((number[group] or "0").replace(",", "")))

    value = read("whole") + read("above") / read("below") if number["below"] else read("digits")
    if number["half"]:
        value += Fraction(1, 2)
    scales = re.findall(r"[a-z]+|\w", number["scale"])
    return value * Fraction(10) ** (int(number["exponent"] or 0) + sum(_POWERS[word] for word in scales))
