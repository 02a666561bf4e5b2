"""The worker as an async Ray actor."""

import gc
import os
import pickle
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import ray
import structlog
from ray._common.utils import get_system_memory
from ray._private.utils import get_used_memory

from rollmill_envs.errors import InputError
from rollmill_workers.host.bundle import Secrets, code_version
from rollmill_workers.host.capacity import Memory
from rollmill_workers.host.worker import Worker
from rollmill_workers.job import Job


def _scratch() -> Path:
    node = ray._private.worker.global_worker.node
    assert node is not None
    return Path(node.get_session_dir_path())


def _container_memory() -> Memory:
    total = get_system_memory()
    return Memory(total, total - get_used_memory())


def _markers(worker_id: str) -> Path:
    return _scratch() / f"rollmill-{worker_id}"


def read_markers(worker_id: str) -> bytes:
    """Run this on the worker's node."""
    return _markers(worker_id).read_bytes()


class _TidyWorker(Worker):
    """A cluster outlives its sweeps, and isolated trials have a worker each."""

    def __init__(self, job: Job, markers: Path, neighbours: int) -> None:
        super().__init__(job, markers, _container_memory, neighbours)
        self._markers = markers

    async def close(self) -> None:
        await super().close()
        self._markers.unlink(missing_ok=True)


def make_worker(
    worker_id: str, version: str | None, orders: bytes, secrets: bytes, neighbours: int, archive: bytes | None
) -> Worker | None:
    """Return None to ask for the archive of the sweep's files. The job stays pickled until the versions match."""
    if version and version != code_version():
        raise InputError(
            f"node {ray.util.get_node_ip_address()} has rollmill {code_version()}, and the driver {version}: "
            "install the same build on every node"
        )
    job, bundle = pickle.loads(orders)
    if archive is not None:
        job = bundle.unpack(archive, _scratch(), job)
    elif bundle.on_disk:
        os.environ["ROLLMILL_DATA"] = bundle.data_home
    else:
        return None
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a tool's prints must not mix with results
    # Not whatever stream a tool has redirected its output to.
    structlog.configure(logger_factory=structlog.PrintLoggerFactory(sys.stderr))
    private = msgspec.msgpack.decode(secrets, type=Secrets)
    os.environ.update(private.variables)
    worker = _TidyWorker(replace(job, keys=private.keys), _markers(worker_id), neighbours)
    # Trials make almost no cycles, so frequent collections would only walk live objects.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
    return worker


def actor_class() -> type:
    """A local class is sent whole, so on a node without rollmill only `start` fails, and with a plain ImportError."""

    class RayWorker:
        async def start(self, *arguments: Any) -> bool:
            """Keys come here and not to the constructor, whose arguments Ray stores."""
            from rollmill_workers.host import ray_actor

            self._worker: Any = ray_actor.make_worker(*arguments)
            return self._worker is not None

        async def exchange(self, message: bytes) -> Any:
            return await self._worker.exchange(message)

        async def wake(self) -> None:
            self._worker.wake()

    return RayWorker
