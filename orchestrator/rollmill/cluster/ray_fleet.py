"""A Ray cluster as a source of workers: where they go, how many more to ask for, and what it is told of the run."""

import asyncio
import ipaddress
import math
import threading
import time
from collections import Counter
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import psutil
import ray
import structlog
from ray import cloudpickle
from ray.exceptions import RayError
from ray.util import placement_group, remove_placement_group

from rollmill.cluster.link import Link
from rollmill.cluster.metrics import Metrics
from rollmill.cluster.packing import bundle_of, secrets_of
from rollmill.cluster.ray_link import RayLink, Setup
from rollmill.progress import Progress
from rollmill.sweep.plan import Plan
from rollmill.threads import abandonable
from rollmill_envs.errors import InfrastructureError
from rollmill_workers.host.bundle import code_version
from rollmill_workers.job import Job

_PROCESS_BYTES = 400 << 20
"""Allowed for each one-trial worker: about three times what an idle one holds."""
_HEAD_S = 20.0
_AVOID_S = 10.0
"""Ray lists a node as alive for a while after it is gone, and while it is being drained."""

_log = structlog.get_logger()


class RayFleet:
    """Workers reserve no CPU, since a trainer or another sweep may hold every core of the cluster."""

    def __init__(self, plan: Plan, *, shared: bool, may_grow: bool) -> None:
        job, bundle = plan.job, bundle_of(plan, remote=shared)
        urls = {url for cell in job.cells for model in cell.models for url in model.endpoint.replicas}
        self._local_only = any(_is_loopback(urlsplit(url.strip()).hostname or "") for url in urls)
        self.shared, self._may_grow = shared, may_grow and not self._local_only
        self._fixed = job.run.workers
        self._setup = Setup(
            version=code_version() if shared else None,
            secrets=secrets_of(job),
            archive=ray.put(bundle.pack()) if shared else None,
            block_timeout=job.run.block_timeout,
            has_key_commands=any(model.key_command for cell in job.cells for model in cell.models),
        )
        self._bundle = bundle
        self._orders: tuple[Job, bytes] = job, self._pickled(job)
        self._metrics = Metrics(plan.manifest.name) if shared else None
        self._placed: Counter[str] = Counter()
        self._avoided_until: dict[str, float] = {}
        self._claims: list[Any] = []
        self._claiming = threading.Lock()
        self._nodes: list[dict[str, Any]] = ray.nodes()
        self._choose_nodes()
        if self._local_only and any(node["Alive"] and node["NodeID"] not in self._cores for node in self._nodes):
            _log.warning("other nodes cannot reach a model on this machine's loopback, so all workers stay here")

    def _pickled(self, job: Job) -> bytes:
        return bytes(cloudpickle.dumps((replace(job, keys={}), self._bundle)))

    def link(self, worker_id: str, job: Job) -> Link:
        if self._orders[0] is not job:
            self._orders = job, self._pickled(job)
        node = min(self._cores, key=lambda node: (self._placed[node] + 1) / self._cores[node])
        self._placed[node] += 1
        neighbours = math.ceil(self.workers * self._cores[node] / sum(self._cores.values()))
        return RayLink(self._setup, self._orders[1], worker_id, node, neighbours, self._vacate)

    async def refresh(self, progress: Progress, cores: int) -> None:
        if self._metrics:
            self._metrics.publish(progress)
        try:
            self._nodes = await asyncio.wait_for(abandonable(ray.nodes), _HEAD_S)
            self._choose_nodes()
            if self._may_grow:
                await asyncio.wait_for(abandonable(lambda: self._claim(min(cores, self._fixed or cores))), _HEAD_S)
        except (TimeoutError, RayError) as error:
            self._claims = []
            raise InfrastructureError("the Ray cluster's head no longer answers") from error

    def release(self) -> None:
        self._claim(0)

    def _vacate(self, node: str, node_lost: bool) -> None:
        self._placed[node] -= 1
        if node_lost:
            if node not in self._avoided_until:
                _log.warning("lost a node; its trials go to other workers", node=node[:12])
            self._avoided_until[node] = time.monotonic() + _AVOID_S
            self._choose_nodes()

    def _choose_nodes(self) -> None:
        now = time.monotonic()
        nodes = [node for node in self._nodes if node["Alive"] and self._avoided_until.get(node["NodeID"], 0) < now]
        if self._local_only:
            own = {address.address for addresses in psutil.net_if_addrs().values() for address in addresses}
            nodes = [node for node in nodes if (ip := node["NodeManagerAddress"]) in own or _is_loopback(ip)]
        # A head is often given no CPU, to keep work off it.
        usable = [node for node in nodes if node["Resources"].get("CPU")] or (nodes if self._local_only else [])
        self._cores: dict[str, float] = {node["NodeID"]: node["Resources"].get("CPU", 1) for node in usable}
        self.workers = (self._fixed or math.ceil(sum(self._cores.values()))) if usable else 0
        self.processes = math.ceil(sum(node["Resources"].get("memory", 0) for node in usable) / _PROCESS_BYTES)

    def _claim(self, cores: int) -> None:
        """The autoscaler adds nodes for placement groups that do not fit. They die with the driver; requests do not."""
        with self._claiming:
            while len(self._claims) < cores:
                self._claims.append(placement_group([{"CPU": 1}]))
            while len(self._claims) > cores:
                remove_placement_group(self._claims.pop())


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified
