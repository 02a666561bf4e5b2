"""Replaying trials in new processes, to tell a suite that has changed from one that never gives the same twice.

One process would not do: the order of a set, a process id or a temporary folder stays the same within it.
"""

import asyncio
import os
import pickle
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from rollmill.threads import closing_loop
from rollmill_workers.job import Job
from rollmill_workers.messages import Lease, Orders, Report
from rollmill_workers.rows import ErrorRow

_PROCESSES = 4
_PAUSE_S = 0.6
"""Between a process's two rounds, so that a clock in whole seconds has moved since the first replay."""


async def replay_afresh(job: Job, leases: list[Lease]) -> list[list[ErrorRow]]:
    """For each lease, how its further replays ended. A process that crashes adds none."""
    from ray import cloudpickle

    with TemporaryDirectory() as folder:
        orders = cloudpickle.dumps((job, msgspec.msgpack.encode(Orders(leases))))
        results = [Path(folder, str(number)) for number in range(_PROCESSES)]
        await asyncio.gather(*(_in_a_new_process(orders, result) for result in results))
        errors = [
            error
            for result in filter(Path.exists, results)
            for error in msgspec.msgpack.decode(result.read_bytes(), type=list[ErrorRow])
        ]
    return [[error for error in errors if error.trial_id == lease.trial_id] for lease in leases]


async def _in_a_new_process(orders: bytes, result: Path) -> None:
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", __name__, result),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.DEVNULL,
        stderr=asyncio.subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    try:
        await process.communicate(orders)
    finally:
        with suppress(ProcessLookupError):
            process.kill()


async def _replay_twice(job: Job, orders: bytes) -> list[ErrorRow]:
    from rollmill_workers.host.worker import Worker

    worker, count = Worker(job), len(msgspec.msgpack.decode(orders, type=Orders).leases)
    errors: list[ErrorRow] = []
    for rounds in (1, 2):
        message = orders
        while len(errors) < count * rounds:
            errors += msgspec.msgpack.decode(await worker.exchange(message), type=Report).errors
            message = msgspec.msgpack.encode(Orders())
        await asyncio.sleep(_PAUSE_S * (rounds == 1))
    return errors


if __name__ == "__main__":
    with closing_loop(asyncio.new_event_loop()) as loop:
        replayed = loop.run_until_complete(_replay_twice(*pickle.load(sys.stdin.buffer)))
    Path(sys.argv[1]).write_bytes(msgspec.msgpack.encode(replayed))
    os._exit(0)  # a suite's threads must not keep it
