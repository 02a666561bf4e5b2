"""loop8's bare loop, with long results. It takes the same arguments."""

import sys

import uvloop

from tests.perf.long.text import amend
from tests.perf.loop8 import bare

if __name__ == "__main__":
    uvloop.run(bare.main(*sys.argv[1:], amend=amend))
