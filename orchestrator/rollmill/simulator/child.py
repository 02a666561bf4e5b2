"""The main program of the simulated model's process."""

import asyncio
import os
import pickle
import resource
import sys
from contextlib import suppress

import msgspec
import uvloop

from rollmill.simulator.process import Greeting
from rollmill.simulator.server import Simulator
from rollmill_envs.errors import InputError


async def main() -> None:
    # What a suite prints must not reach the parent's pipe.
    parent = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    with suppress(ValueError):  # macOS reports a hard limit that it will not grant.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    def greet(greeting: Greeting) -> None:
        os.write(parent, msgspec.json.encode(greeting) + b"\n")

    sys.path[:] = pickle.load(sys.stdin.buffer)
    try:
        async with Simulator(*pickle.load(sys.stdin.buffer)).listen() as base_url:
            greet(Greeting(base_url))
            await asyncio.to_thread(sys.stdin.buffer.read)
    except InputError as error:
        greet(Greeting(bad_input=str(error)))


if __name__ == "__main__":
    uvloop.run(main())
