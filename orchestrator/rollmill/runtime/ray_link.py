"""One worker as a Ray actor."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import ActorDiedError, OutOfMemoryError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rollmill.runtime.link import WorkerLost
from rollmill_envs.errors import InfrastructureError, InputError
from rollmill_workers.breadcrumbs import suspects
from rollmill_workers.ray_actor import RayWorker, read_breadcrumbs

_READ_S = 20.0


@dataclass
class Setup:
    """What every worker of a run starts with."""

    version: str | None
    orders: bytes
    archive: Any
    """A reference to the suites' files, where workers may be on other machines."""
    block_timeout: float

    def __post_init__(self) -> None:
        self.actor: Any = ray.remote(num_cpus=0)(RayWorker)
        self.reader: Any = ray.remote(num_cpus=0, max_retries=0)(read_breadcrumbs)


class RayLink:
    def __init__(self, setup: Setup, worker_id: str, node: str, neighbours: int, on_close: Callable[[], None]) -> None:
        self._setup, self._id, self._neighbours, self._on_close = setup, worker_id, neighbours, on_close
        self._placement = NodeAffinitySchedulingStrategy(node, soft=False)
        self._actor = setup.actor.options(scheduling_strategy=self._placement).remote()

    async def start(self) -> None:
        setup = self._setup
        arguments = self._id, setup.version, setup.orders, self._neighbours
        if not await _result(self._actor.start.remote(*arguments, None)):
            if setup.archive is None:
                raise InfrastructureError("a suite's files changed during the run, so a new worker cannot load them")
            await _result(self._actor.start.remote(*arguments, setup.archive))

    async def exchange(self, orders: bytes) -> bytes:
        answer = asyncio.ensure_future(_result(self._actor.exchange.remote(orders)))
        limit = self._setup.block_timeout
        try:
            # A worker that is slow to answer is hung only if it also does nothing else.
            before: bytes | None = None
            while not (await asyncio.wait([answer], timeout=limit / 2))[0]:
                crumbs = await self._breadcrumbs()
                if crumbs == before and not answer.done():
                    raise WorkerLost(f"it was blocked for {limit:g} s (run.block_timeout)", "hung")
                before = crumbs
            return bytes(answer.result())
        finally:
            answer.cancel()

    def wake(self) -> None:
        self._actor.wake.remote()

    async def close(self) -> None:
        self._on_close()
        await asyncio.to_thread(ray.kill, self._actor)

    async def suspects(self) -> set[str]:
        crumbs = await self._breadcrumbs()
        return suspects(crumbs) if crumbs else set()

    async def _breadcrumbs(self) -> bytes:
        """Empty when the worker's node is gone."""
        reader = self._setup.reader.options(scheduling_strategy=self._placement)
        try:
            return bytes(await asyncio.wait_for(reader.remote(self._id), _READ_S))
        except (RayError, TimeoutError):
            return b""


async def _result(reference: Any) -> Any:
    try:
        return await reference
    except RayTaskError as error:
        if isinstance(error.cause, ImportError):
            raise _not_installed(error) from error
        raise error.cause from error
    except OutOfMemoryError as error:
        raise WorkerLost("its machine ran out of memory", "out_of_memory") from error
    except RayError as error:
        if isinstance(error, ActorDiedError) and "failed to import" in str(error):
            raise _not_installed(error) from error
        raise WorkerLost(f"its process ended ({type(error).__name__})") from error


def _not_installed(error: RayError) -> InputError:
    cause = str(error).strip().splitlines()[-1]
    return InputError(f"a node of the cluster lacks a package ({cause}): install what the driver has on every node")
