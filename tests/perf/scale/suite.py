"""A trial that writes to its snapshot and, given a folder to `park` in, waits until that folder has a file `go`."""

import asyncio
import os
from pathlib import Path

from rollmill import Suite, Task

TASKS = 100


class Lot:
    """One worker's parked trials. Their number is in a file named after the process."""

    parked = 0
    released = None

    @classmethod
    async def park(cls, folder):
        if cls.released is None:
            cls.released = asyncio.Event()
            cls.watching = asyncio.create_task(cls.watch(folder))
        cls.parked += 1
        await cls.released.wait()

    @classmethod
    async def watch(cls, folder):
        while not (folder / "go").exists():
            (folder / f"{os.getpid()}.count").write_text(str(cls.parked))
            await asyncio.sleep(0.5)
        cls.released.set()


def suite(park: Path | None = None, result_bytes: int = 100):
    async def work(db) -> str:
        """Mark the job as done."""
        db["jobs"]["7"]["status"] = "done"
        if park:
            await Lot.park(park)
        return os.urandom(result_bytes // 2).hex()

    return Suite(
        name="scale",
        system="Follow the policy. " * 300,
        state={"jobs": {str(number): {"status": "open", "owner": f"user {number}"} for number in range(1000)}},
        tools=[work],
        grade=lambda db: db["jobs"]["7"]["status"] == "done",
        tasks=[Task(id=str(number), prompt=f"This is customer {number}. Do job 7.") for number in range(TASKS)],
        version="1",
    )
