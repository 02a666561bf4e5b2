"""The simulated model in a child process, so that its work is not the run's."""

import asyncio
import os
import pickle
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import msgspec

from rollmill.simulator.behaviour import Behaviour
from rollmill.simulator.catalogue import Source, Suites, sources_of
from rollmill_envs.errors import InputError


class Greeting(msgspec.Struct):
    """The one line that the child writes."""

    base_url: str = ""
    bad_input: str = ""


@asynccontextmanager
async def serve(
    suites: Suites,
    behaviour: Behaviour = Behaviour(),  # noqa: B008
) -> AsyncIterator[str]:
    """Run the simulated model while the block lasts, and give its base URL.

    The child ends when its input closes, so it never outlives this process. It has a session of its own, so a Ctrl-C
    leaves it serving the trials that are winding down.
    """
    orders = _pickled(sources_of(suites), behaviour)
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "rollmill.simulator.child"),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        start_new_session=True,
    )
    assert child.stdin and child.stdout
    try:
        child.stdin.write(pickle.dumps([os.path.abspath(folder) for folder in sys.path]) + orders)
        line = await child.stdout.readline()
        if not line:
            raise RuntimeError(f"The simulated model ended at its start, with status {await child.wait()}.")
        greeting = msgspec.json.decode(line, type=Greeting)
        if greeting.bad_input:
            raise InputError(greeting.bad_input)
        yield greeting.base_url
    finally:
        child.stdin.close()
        with suppress(ProcessLookupError):
            child.kill()
        await child.wait()


def _pickled(sources: list[Source], behaviour: Behaviour) -> bytes:
    if all(isinstance(source.ref.use, str) for source in sources):
        return pickle.dumps((sources, behaviour))
    # A suite object may hold functions from a notebook or a script, which only cloudpickle can carry.
    from ray import cloudpickle

    return bytes(cloudpickle.dumps((sources, behaviour)))
