"""A program that dies just as it has started the n-th of a sandbox's helpers, and prints their process group."""

import asyncio
import os
import sys

from rollmill import Sandbox
from rollmill_envs.sandbox.bubblewrap.helpers import Helper
from rollmill_envs.sandbox.trial import TrialSandbox


def main(starts):
    started = Helper.__init__

    def start(self, command):
        nonlocal starts
        started(self, command)
        if not (starts := starts - 1):
            print(os.getpgid(self.process.pid), flush=True)
            os._exit(0)

    async def run():
        await TrialSandbox(Sandbox()).run(":")

    Helper.__init__ = start
    asyncio.run(run())


if __name__ == "__main__":
    main(int(sys.argv[1]))
