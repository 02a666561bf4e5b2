import re

SECONDS = {"h": 3600, "m": 60, "s": 1}


def parse(text):
    """The seconds in a text such as "90s" or "1h30m". Raises ValueError for any other text."""
    if not re.fullmatch(r"(\d+[hms])+", text):
        raise ValueError(f"not a duration: {text!r}")
    total = 0
    for number, unit in re.findall(r"(\d+)([hms])", text):
        total = int(number) * SECONDS[unit]
    return total
