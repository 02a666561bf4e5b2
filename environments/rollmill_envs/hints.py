"""Wording shared by messages about bad input."""

from collections import Counter
from collections.abc import Iterable
from difflib import get_close_matches

from rollmill_envs.errors import InputError


def did_you_mean(word: object, known: Iterable[object]) -> str:
    """A question to append to a sentence, or '' when nothing is close."""
    close = get_close_matches(str(word), [str(name) for name in known], n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def refuse_duplicates(names: Iterable[str], what: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"{what} {name!r} is used {count} times. Give each its own.")


def check_choice(option: str, value: str, choices: Iterable[str]) -> None:
    choices = list(dict.fromkeys(choices))
    if value not in choices:
        hint = did_you_mean(value, choices)
        raise InputError(f"{option}: there is no {value!r}.{hint} Choose from: {', '.join(choices)}.")
