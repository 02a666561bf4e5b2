"""Replaying trials in new processes, to tell a suite that has changed from one that never gives the same twice.

One process would not do: the order of a set, a process id or a temporary folder stays the same within it.
"""

import asyncio
import gc
import os
import pickle
import sys
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from rollmill.threads import closing_loop
from rollmill_workers.job import Job
from rollmill_workers.messages import Lease, Orders, Report
from rollmill_workers.rows import ErrorRow

_FURTHER_PROCESSES = 3
_TICK_S = 1.0
"""The last replays come so long after the run's own, so that a clock in whole seconds has moved."""


async def replay_afresh(job: Job, leases: list[Lease]) -> AsyncIterator[list[ErrorRow]]:
    """How further replays ended: first in one process, which is mostly enough to see them differ, then in more."""
    from ray import cloudpickle

    later = time.time() + _TICK_S
    orders = msgspec.msgpack.encode(Orders(leases))
    yield await _in_a_new_process(cloudpickle.dumps((job, orders, [0.0])))
    twice = cloudpickle.dumps((job, orders, [0.0, later]))
    results = await asyncio.gather(*(_in_a_new_process(twice) for _ in range(_FURTHER_PROCESSES)))
    yield [error for errors in results for error in errors]


async def _in_a_new_process(arguments: bytes) -> list[ErrorRow]:
    """A process that crashes gives nothing."""
    with TemporaryDirectory() as folder:
        result = Path(folder, "result")
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", __name__, result),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.DEVNULL,
            stderr=asyncio.subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        try:
            await process.communicate(arguments)
        finally:
            with suppress(ProcessLookupError):
                process.kill()
        return msgspec.msgpack.decode(result.read_bytes(), type=list[ErrorRow]) if result.exists() else []


async def _replay(job: Job, orders: bytes, times: list[float]) -> list[ErrorRow]:
    """Once for each of `times`, and not before it."""
    from rollmill_workers.host.worker import Worker

    worker, count = Worker(job), len(msgspec.msgpack.decode(orders, type=Orders).leases)
    errors: list[ErrorRow] = []
    for rounds, at in enumerate(times, 1):
        await asyncio.sleep(min(at - time.time(), _TICK_S))
        message = orders
        while len(errors) < count * rounds:
            errors += msgspec.msgpack.decode(await worker.exchange(message), type=Report).errors
            message = msgspec.msgpack.encode(Orders())
    return errors


if __name__ == "__main__":
    gc.set_threshold(100_000)  # most of this short life is imports, and what they make stays alive
    with closing_loop(asyncio.new_event_loop()) as loop:
        replayed = loop.run_until_complete(_replay(*pickle.load(sys.stdin.buffer)))
    Path(sys.argv[1]).write_bytes(msgspec.msgpack.encode(replayed))
    os._exit(0)  # a suite's threads must not keep it
