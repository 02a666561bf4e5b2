import re
from difflib import unified_diff
from random import Random

from rollmill.viewer.evidence.diffs import diff_lines


def patched(old, diff):
    new, at = [], 0
    for line in diff:
        if header := re.fullmatch(r"@@ -(\d+)(,0)?\S* \+(\d+)(,0)?\S* @@", line):
            start = int(header[1]) - (not header[2])
            new, at = new + old[at:start], start
            assert len(new) == int(header[3]) - (not header[4])
            continue
        assert line[0] == "+" or old[at] == line[1:]
        at += line[0] != "+"
        new += [line[1:]] * (line[0] != "-")
    return new + old[at:]


def test_a_diff_turns_the_old_text_into_the_new():
    rng = Random(0)
    for _ in range(500):
        kinds = rng.choice([3, 30, 1000])
        old = [str(rng.randrange(kinds)) for _ in range(rng.randrange(40))]
        new = old.copy()
        for _ in range(rng.randrange(5)):
            at = rng.randint(0, len(new))
            new[at : at + rng.randrange(3)] = rng.choices([*old, "new"], k=rng.randrange(3))
        assert patched(old, diff_lines(old, new)) == new


def test_a_moved_line_and_an_edit_read_as_in_difflib():
    old = [f"line {number}" for number in range(30)]
    new = [old[-1], *old[:10], "edited", *old[11:-1]]
    assert list(diff_lines(old, new)) == list(unified_diff(old, new, lineterm="", n=2))[2:]
