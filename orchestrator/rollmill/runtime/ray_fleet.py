"""A Ray cluster as a source of workers: where they go, how many more to ask for, and what it is told of the run."""

import asyncio
import math
from collections import Counter
from typing import Any

import ray
from ray import cloudpickle
from ray.util import placement_group, remove_placement_group

from rollmill.progress import Progress
from rollmill.runtime.link import Link
from rollmill.runtime.metrics import Metrics
from rollmill.runtime.packing import pack_list
from rollmill.runtime.ray_link import RayLink, Setup
from rollmill.sweep.plan import Plan
from rollmill_envs.errors import InfrastructureError
from rollmill_workers.shipment import code_version

_PROCESS_BYTES = 400 << 20
"""Allowed for each one-trial worker: about three times what an idle one holds."""
_HEAD_S = 30.0


class RayFleet:
    """Workers reserve no CPU, since a trainer or another sweep may hold every core of the cluster."""

    def __init__(self, plan: Plan, *, shared: bool, may_grow: bool) -> None:
        self.shared, self._may_grow = shared, may_grow
        self._fixed = plan.job.run.workers
        packing = pack_list(plan, remote=shared)
        self._setup = Setup(
            version=code_version() if shared else None,
            orders=cloudpickle.dumps((plan.job, packing)),
            archive=ray.put(packing.pack()) if shared else None,
            block_timeout=plan.job.run.block_timeout,
        )
        self._metrics = Metrics(plan.manifest.name) if shared else None
        self._placed: Counter[str] = Counter()
        self._claims: list[Any] = []
        self._read_nodes(ray.nodes())

    def link(self, worker_id: str) -> Link:
        node = min(self._cores, key=lambda node: (self._placed[node] + 1) / self._cores[node])
        self._placed[node] += 1
        neighbours = math.ceil(self.workers * self._cores[node] / sum(self._cores.values()))
        return RayLink(self._setup, worker_id, node, neighbours, lambda: self._placed.subtract([node]))

    async def refresh(self, progress: Progress, cores: int) -> None:
        if self._metrics:
            self._metrics.publish(progress)
        if self.shared:
            try:
                self._read_nodes(await asyncio.wait_for(asyncio.to_thread(ray.nodes), _HEAD_S))
            except (TimeoutError, ray.exceptions.RayError) as error:
                raise InfrastructureError("the Ray cluster's head no longer answers") from error
        if self._may_grow:
            await asyncio.to_thread(self._claim, min(cores, self._fixed or cores))

    def _read_nodes(self, nodes: list[dict[str, Any]]) -> None:
        usable = {node["NodeID"]: node["Resources"] for node in nodes if node["Alive"] and node["Resources"].get("CPU")}
        self._cores: dict[str, float] = {node: resources["CPU"] for node, resources in usable.items()}
        self.workers = (self._fixed or math.ceil(sum(self._cores.values()))) if usable else 0
        memory = sum(resources.get("memory", 0) for resources in usable.values())
        self.processes = math.ceil(memory / _PROCESS_BYTES)

    def _claim(self, cores: int) -> None:
        """The autoscaler adds nodes for placement groups that do not fit. Unlike a request, they die with the driver."""
        while len(self._claims) < cores:
            self._claims.append(placement_group([{"CPU": 1}]))
        while len(self._claims) > cores:
            remove_placement_group(self._claims.pop())
