"""The worker as an async Ray actor."""

import gc
import os
import pickle
import shutil
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import ray

from rollmill_envs.errors import InputError
from rollmill_workers.crash_markers import CrashMarkers
from rollmill_workers.host.bundle import Secrets, code_version
from rollmill_workers.host.worker import Worker
from rollmill_workers.job import Job
from rollmill_workers.key_command import Relay, keys
from rollmill_workers.logs import log_everything_to
from rollmill_workers.trial.journal import RECENT

_MARKERS = "markers"


def _scratch() -> Path:
    node = ray._private.worker.global_worker.node
    assert node is not None
    return Path(node.get_session_dir_path())


def _folder(worker_id: str) -> Path:
    return _scratch() / f"rollmill-{worker_id}"


def read_remains(worker_id: str) -> tuple[bytes, list[bytes]]:
    """A worker's crash markers, and its files of recent journal entries. Run this on the worker's node."""
    folder, recent = _folder(worker_id), []
    for file in sorted(folder.glob(f"{RECENT}*")):
        with suppress(FileNotFoundError):  # a worker that is only slow goes on replacing them
            recent.append(file.read_bytes())
    return (folder / _MARKERS).read_bytes(), recent


class _TidyWorker(Worker):
    """A cluster outlives its sweeps, and isolated trials have a worker each."""

    def __init__(self, job: Job, folder: Path, neighbours: int) -> None:
        folder.mkdir(mode=0o700, exist_ok=True)
        super().__init__(job, folder, neighbours, CrashMarkers(folder / _MARKERS), compress=True)
        self._folder, self.relay = folder, Relay()
        keys.fetch = self.relay.fetch

    async def close(self) -> None:
        await super().close()
        shutil.rmtree(self._folder, ignore_errors=True)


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
    private = msgspec.msgpack.decode(secrets, type=Secrets)
    os.environ.update(private.variables)
    worker = _TidyWorker(replace(job, keys=private.keys), _folder(worker_id), neighbours)
    log_everything_to(worker.log)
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

        async def call(self, function: Any, *arguments: Any) -> Any:
            import asyncio
            from concurrent.futures import ThreadPoolExecutor

            thread = ThreadPoolExecutor(1)  # tools may hold all of the loop's own
            try:
                return await asyncio.wrap_future(thread.submit(function, *arguments))
            finally:
                thread.shutdown(wait=False)

        async def relay_keys(self, answer: Any) -> Any:
            return await self._worker.relay.exchange(answer)

    return RayWorker
