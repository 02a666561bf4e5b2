"""The worker as an async Ray actor."""

import gc
import os
import sys
from pathlib import Path

import ray

from rollmill_workers.job import Job
from rollmill_workers.worker import Worker


def _breadcrumbs(worker_id: str) -> Path:
    return Path(ray._private.worker.global_worker.node.get_session_dir_path()) / f"rollmill-{worker_id}"


def read_breadcrumbs(worker_id: str) -> bytes:
    """Run this on the worker's node."""
    return _breadcrumbs(worker_id).read_bytes()


class RayWorker:
    async def start(self, worker_id: str, job: Job) -> str:
        """The job comes here and not to the constructor, whose arguments Ray stores: it holds keys."""
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a tool's prints must not mix with results
        self._worker = Worker(job, _breadcrumbs(worker_id))
        # Trials make almost no cycles, so frequent collections would only walk live objects.
        gc.freeze()
        gc.set_threshold(50_000, 20, 20)
        return str(ray.get_runtime_context().get_node_id())

    async def exchange(self, message: bytes) -> bytes:
        return await self._worker.exchange(message)

    async def wake(self) -> None:
        self._worker.wake()
