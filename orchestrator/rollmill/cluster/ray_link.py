"""One worker as a Ray actor."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rollmill.cluster.link import WorkerLost
from rollmill.threads import abandonable
from rollmill_envs.errors import InfrastructureError, InputError
from rollmill_workers.crash_markers import suspects
from rollmill_workers.host.bundle import Secrets
from rollmill_workers.host.ray_actor import actor_class, read_remains
from rollmill_workers.key_command import KeyCommand, keys
from rollmill_workers.messages import JournalEntry
from rollmill_workers.trial.journal import read_recent

_READ_S = 30.0
_KILL_S = 2.0


@dataclass
class Setup:
    """What every worker of a run starts with."""

    version: str | None
    secrets: Secrets
    """Apart from the pickled job, since Ray passes a large argument through its object store, which spills to disk."""
    archive: Any
    """A reference to the suites' files, where workers may be on other machines."""
    block_timeout: float
    has_key_commands: bool

    def __post_init__(self) -> None:
        options: dict[str, Any] = {"num_cpus": 0, "enable_task_events": False}
        self.actor: Any = ray.remote(**options)(actor_class())
        self.reader: Any = ray.remote(num_cpus=0, max_retries=0)(read_remains)


class RayLink:
    def __init__(
        self,
        setup: Setup,
        orders: bytes,
        worker_id: str,
        node: str,
        neighbours: int,
        on_close: Callable[[str, bool], None],
    ) -> None:
        """`on_close` gets the node, and whether it was lost."""
        self._setup, self._id, self._node, self._neighbours = setup, worker_id, node, neighbours
        self._orders, self._on_close = orders, on_close
        self._recent: list[bytes] = []
        self._placement = NodeAffinitySchedulingStrategy(node, soft=False)
        self._actor: Any = None
        self._relaying: asyncio.Task[None] | None = None
        self._closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._markers: bytes | None = b""
        """As last read; None when the node did not answer."""

    async def start(self) -> None:
        setup = self._setup
        self._actor = await abandonable(setup.actor.options(scheduling_strategy=self._placement).remote)
        arguments = self._id, setup.version, self._orders, setup.secrets.encode(), self._neighbours
        if not await self._result(self._actor.start.remote(*arguments, None)):
            if setup.archive is None:
                raise InfrastructureError("a suite's files changed during the run, so a new worker cannot load them")
            await self._result(self._actor.start.remote(*arguments, setup.archive))
        if setup.has_key_commands:
            self._relaying = asyncio.create_task(self._relay_keys())

    async def _relay_keys(self) -> None:
        answer: str | InputError | None = None
        with suppress(RayError):  # `exchange` reports a worker that is lost
            while True:
                request: tuple[KeyCommand, str] = await self._actor.relay_keys.remote(answer)
                try:
                    answer = await keys.other_than(*request)
                except InputError as error:
                    answer = error

    async def exchange(self, orders: bytes) -> bytes:
        answer = asyncio.wrap_future(self._actor.exchange.remote(orders).future())
        limit, self._markers = self._setup.block_timeout, b""
        try:
            # A worker that is slow to answer is hung only if it also does nothing else.
            before: list[bytes | None] = []
            while not (await asyncio.wait([answer], timeout=limit / 2))[0]:
                markers = await self._read_markers()
                if markers in before and not answer.done():
                    raise self._lost(WorkerLost(f"it was blocked for {limit:g} s (run.block_timeout)", "hung"))
                before = [markers]
            return bytes(await self._result(answer))
        finally:
            answer.cancel()

    def wake(self) -> None:
        self._actor.wake.remote()

    async def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        # In a thread, since large arguments are copied to the object store first.
        async def called() -> Any:
            return await (await abandonable(lambda: self._actor.call.remote(function, *arguments)))

        answer = asyncio.create_task(called())
        try:
            # Without its head, Ray would never say that the worker is gone.
            await asyncio.wait([answer, self._closed], return_when=asyncio.FIRST_COMPLETED)
            if not answer.done():
                raise WorkerLost("it was given up")
            return answer.result()
        finally:
            answer.cancel()

    async def close(self) -> None:
        self._closed.set_result(None)
        self._on_close(self._node, self._markers is None)
        if self._relaying:
            self._relaying.cancel()
        if self._actor is not None:
            with suppress(TimeoutError, RayError):
                await asyncio.wait_for(abandonable(lambda: ray.kill(self._actor)), _KILL_S)

    async def suspects(self) -> set[str]:
        return suspects(self._markers) if self._markers else set()

    def recent(self) -> Iterable[JournalEntry]:
        return read_recent(self._recent)

    async def _read_markers(self) -> bytes | None:
        reader = self._setup.reader.options(scheduling_strategy=self._placement)
        try:
            async with asyncio.timeout(_READ_S):
                self._markers, self._recent = await (await abandonable(lambda: reader.remote(self._id)))
        except (RayTaskError, OutOfMemoryError):  # the node is there, but the worker never started or memory is short
            self._markers = b""
        except (RayError, TimeoutError):
            self._markers = None
        return self._markers

    async def _result(self, reference: Any) -> Any:
        try:
            return await reference
        except RayTaskError as error:
            if isinstance(error.cause, ImportError):
                raise await self._not_installed(error) from error
            raise error.cause from error
        except OutOfMemoryError as error:
            await self._read_markers()
            raise WorkerLost("its machine ran out of memory", "out_of_memory") from error
        except RayError as error:
            await self._read_markers()
            raise self._lost(WorkerLost(f"its process ended ({type(error).__name__})")) from error

    def _lost(self, on_live_node: WorkerLost) -> WorkerLost:
        return WorkerLost("its node is out of reach", "node_lost") if self._markers is None else on_live_node

    async def _not_installed(self, error: RayError) -> InputError:
        cause = str(error).strip().splitlines()[-1]
        node = next(node for node in await abandonable(ray.nodes) if node["NodeID"] == self._node)
        return InputError(
            f"node {node['NodeManagerAddress']} lacks a package ({cause}): install what the driver has on every node"
        )
