"""Real text that is each trial's own: random stretches of the standard library's source."""

import os
import random
from pathlib import Path

from tests.perf.loop8 import workload

RESULT_CHARACTERS = 7650
REPLY_CHARACTERS = 800
_MARK = {"ascii": "", "accents": " \N{EM DASH} caf\xe9", "emoji": " \N{ROCKET}"}[os.environ.get("LONG_TEXT", "ascii")]
"""One such character makes Python keep a whole string in 2 or 4 bytes a character."""
_SOURCE = "".join(file.read_text("ascii", "ignore") for file in sorted(Path(os.__file__).parent.glob("*.py")))


def stretch(characters):
    start = random.randrange(len(_SOURCE) - characters)
    return _SOURCE[start : start + characters] + _MARK


def amend(orders, order_id, quantity, note):
    orders[order_id] = quantity
    return stretch(RESULT_CHARACTERS)


def is_last(quantity):
    return quantity == len(workload.CALLS)
