"""CPU time and peak memory of every feature, at a usual size and at ten times that.

python -m tests.perf.features [ROW...] [--scale FACTOR] [--keep FOLDER] [--list]
"""

import argparse
import sys
from contextlib import nullcontext
from fnmatch import fnmatch
from pathlib import Path

import uvloop

from tests.perf import harness
from tests.perf.features import agents, replaying, running, serving, states, stored, viewing
from tests.perf.features.bench import Bench, Unavailable

ROWS = running.ROWS | agents.ROWS | states.ROWS | serving.ROWS | replaying.ROWS | stored.ROWS | viewing.ROWS
GROWTH = 10
HEADER = """\
| Row | Usual size | CPU s | at 10x | Ratio | One more | Peak MiB | at 10x | Ratio |
|---|---|--:|--:|--:|--:|--:|--:|--:|"""


def duration(seconds):
    if seconds >= 1e-3:
        return f"{seconds * 1e3:.3g} ms"
    return f"{seconds * 1e6:.3g} µs" if seconds > 0 else "0"


async def table(names, scale, folder):
    """Print the rows, and return those that grew faster than their size."""
    print(HEADER, flush=True)
    too_fast = []
    for name in names:
        row = ROWS[name]
        size = row.size * scale
        try:
            usual, large = [await row.measure(Bench(folder, name, n), n) for n in (size, size * GROWTH)]
        except Unavailable as reason:
            print(f"| {name} | skipped: {reason} |", flush=True)
            continue
        cpu, memory = large.cpu_s / usual.cpu_s, large.peak_rss / usual.peak_rss
        one_more = duration((large.cpu_s - usual.cpu_s) / (size * (GROWTH - 1)))
        print(
            f"| {name} | {size:,} {row.unit} | {usual.cpu_s:.2f} | {large.cpu_s:.2f} | {cpu:.1f} | {one_more} "
            f"| {usual.peak_rss >> 20} | {large.peak_rss >> 20} | {memory:.1f} |",
            flush=True,
        )
        if max(cpu, memory) > GROWTH:
            too_fast.append(name)
    return too_fast


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", default=["*"], metavar="ROW", help="a name or a glob; default: all")
    parser.add_argument("--scale", type=int, default=1, metavar="FACTOR", help="multiply every size")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep inputs and results here, for a profiler")
    parser.add_argument("--list", action="store_true", help="print the rows' names")
    options = parser.parse_args()
    names = [name for pattern in options.rows for name in ROWS if fnmatch(name, pattern)]
    if unknown := [pattern for pattern in options.rows if not any(fnmatch(name, pattern) for name in ROWS)]:
        parser.error(f"no row is named {unknown[0]}: see --list")
    if options.list:
        return print("\n".join(names))
    with nullcontext(options.keep.absolute()) if options.keep else harness.scratch() as folder:
        too_fast = uvloop.run(table(names, options.scale, folder))
    return f"These grew faster than their size: {', '.join(too_fast)}" if too_fast else None


if __name__ == "__main__":
    sys.exit(main())
