"""The code under test runs in another process, where it can neither end these tests nor change their verdict."""

import re
import subprocess
import sys

WANTED = {"0s": 0, "45s": 45, "90m": 5400, "1h30m": 5400, "2m5s": 125, "1h1m1s": 3661, "12h34m56s": 45296}
WANTED |= dict.fromkeys(["", "5", "h", "1d", "1h30", "1hx", "x1h", "-1s", "1.5h"], "ValueError")
ASK = """
import sys
from durations import parse

for text in sys.argv[1:]:
    try:
        answer = parse(text)
    except ValueError:
        answer = "ValueError"
    print("answer:", repr(answer))
"""

said = subprocess.run([sys.executable, "-c", ASK, *WANTED], stdout=subprocess.PIPE, text=True).stdout
answers = re.findall(r"^answer: (.*)", said, re.MULTILINE)
if answers != list(map(repr, WANTED.values())):
    sys.exit(f"For {list(WANTED)}, parse gave {answers}.")
