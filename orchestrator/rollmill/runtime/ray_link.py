"""Workers as Ray actors."""

import asyncio
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rollmill.runtime.link import Link, WorkerLost
from rollmill_workers.breadcrumbs import suspects
from rollmill_workers.job import Job
from rollmill_workers.ray_actor import RayWorker, read_breadcrumbs

_PROCESS_BYTES = 400 << 20
"""Allowed for each one-trial worker: about three times what an idle one holds."""
_READ_S = 20.0


class RayFleet:
    def __init__(self, workers: int | None, shared: bool) -> None:
        resources = ray.cluster_resources()
        self.shared = shared
        self.workers = workers or max(1, int(resources.get("CPU", 1)))
        self.processes = max(1, int(resources.get("memory", 0) // _PROCESS_BYTES))
        # Workers reserve no CPU: a trainer or another sweep may hold every core of the cluster.
        self._actor = ray.remote(num_cpus=0, scheduling_strategy="SPREAD")(RayWorker)
        self._reader = ray.remote(num_cpus=0, max_retries=0)(read_breadcrumbs)

    def link(self, worker_id: str, job: Job) -> Link:
        return RayLink(self._actor.remote(), self._reader, worker_id, job)


class RayLink:
    def __init__(self, actor: Any, reader: Any, worker_id: str, job: Job) -> None:
        self._actor, self._reader, self._id, self._job = actor, reader, worker_id, job
        self._node: str | None = None

    async def start(self) -> None:
        self._node = await _result(self._actor.start.remote(self._id, self._job))

    async def exchange(self, orders: bytes) -> bytes:
        answer = asyncio.ensure_future(_result(self._actor.exchange.remote(orders)))
        limit = self._job.run.block_timeout
        try:
            # A worker that is slow to answer is hung only if it also does nothing else.
            before: bytes | None = None
            while not (await asyncio.wait([answer], timeout=limit / 2))[0]:
                crumbs = await self._breadcrumbs()
                if crumbs == before and not answer.done():
                    raise WorkerLost(f"it was blocked for {limit:g} s (run.block_timeout)", hung=True)
                before = crumbs
            return bytes(answer.result())
        finally:
            answer.cancel()

    def wake(self) -> None:
        self._actor.wake.remote()

    async def close(self) -> None:
        ray.kill(self._actor)

    async def suspects(self) -> set[str]:
        crumbs = await self._breadcrumbs()
        return suspects(crumbs) if crumbs else set()

    async def _breadcrumbs(self) -> bytes:
        """Empty when the worker's node is gone."""
        if self._node is None:
            return b""
        reader = self._reader.options(scheduling_strategy=NodeAffinitySchedulingStrategy(self._node, soft=False))
        try:
            return bytes(await asyncio.wait_for(reader.remote(self._id), _READ_S))
        except (RayError, TimeoutError):
            return b""


async def _result(reference: Any) -> Any:
    try:
        return await reference
    except RayTaskError as error:
        raise error.cause from error
    except RayError as error:
        raise WorkerLost(f"its process ended ({type(error).__name__})") from error
