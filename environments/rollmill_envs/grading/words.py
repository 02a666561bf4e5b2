"""Finding required words in the agent's replies."""

import re
import unicodedata
from functools import lru_cache

_THOUSANDS = re.compile(r"(?<![\d,.])\d{1,3}(?:,\d{3})+(?!,?\d)")
# Thai, Chinese, Japanese and Korean run words together, so their letters are no evidence of a longer word.
_LETTER = r"[^\W\u0e00-\u0e7f\u2e80-\u9fff\uac00-\ud7af]"
_DECIMAL = re.compile(r"(?<![\d.])(\d+\.\d+)(?!\.?\d)")


def mentions(text: str, phrase: str) -> bool:
    """Whether `phrase` stands in `text` as whole words: 10 is in "$10.00" but not in "100", "10.5" or "10,000"."""
    return _pattern(phrase).search(_normal(text)) is not None


def _normal(text: str) -> str:
    text = " ".join(unicodedata.normalize("NFKC", text).replace("’", "'").casefold().split())
    text = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), text)
    return _DECIMAL.sub(lambda number: number[0].rstrip("0").rstrip("."), text)


@lru_cache(maxsize=4096)
def _pattern(phrase: str) -> re.Pattern[str]:
    phrase = _normal(phrase)
    before = f"(?<!{_LETTER})" if re.match(_LETTER, phrase[:1]) else ""
    after = f"(?!{_LETTER})" if re.match(_LETTER, phrase[-1:]) else ""
    if phrase[:1].isdigit():
        before += r"(?<!\d\.)"
    if phrase[-1:].isdigit():
        after += r"(?!\.\d)"
    return re.compile(before + re.escape(phrase) + after)
