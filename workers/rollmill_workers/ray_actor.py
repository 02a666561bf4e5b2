"""The worker as an async Ray actor."""

import gc
import os
import pickle
import socket
import sys
from pathlib import Path

import ray
from ray._common.utils import get_system_memory
from ray._private.utils import get_used_memory

from rollmill_envs.errors import InputError
from rollmill_workers.capacity import Memory
from rollmill_workers.shipment import code_version
from rollmill_workers.worker import Worker


def _scratch() -> Path:
    node = ray._private.worker.global_worker.node
    assert node is not None
    return Path(node.get_session_dir_path())


def _container_memory() -> Memory:
    total = get_system_memory()
    return Memory(total, total - get_used_memory())


def read_breadcrumbs(worker_id: str) -> bytes:
    """Run this on the worker's node."""
    return (_scratch() / f"rollmill-{worker_id}").read_bytes()


class RayWorker:
    async def start(
        self, worker_id: str, version: str | None, orders: bytes, neighbours: int, archive: bytes | None
    ) -> bool:
        """Return False to ask for the archive of the sweep's files.

        The job comes here and not to the constructor, whose arguments Ray stores: it holds keys.
        It stays pickled until the versions are known to match.
        """
        if version and version != code_version():
            raise InputError(
                f"node {socket.gethostname()} has rollmill {code_version()}, and the driver {version}: "
                "install the same build on every node"
            )
        job, packing = pickle.loads(orders)
        if archive is not None:
            job = packing.unpack(archive, _scratch(), job)
        elif packing.at_hand:
            os.environ["ROLLMILL_DATA"] = packing.data_home
        else:
            return False
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a tool's prints must not mix with results
        self._breadcrumbs = _scratch() / f"rollmill-{worker_id}"
        self._worker = Worker(job, self._breadcrumbs, _container_memory, neighbours)
        # Trials make almost no cycles, so frequent collections would only walk live objects.
        gc.freeze()
        gc.set_threshold(50_000, 20, 20)
        return True

    async def exchange(self, message: bytes) -> bytes:
        return await self._worker.exchange(message)

    async def wake(self) -> None:
        self._worker.wake()
