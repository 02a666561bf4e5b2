"""Getting a fleet: this process, the Ray cluster that it is already on, one at an address, or an embedded one."""

import asyncio
import atexit
import logging
import os
import secrets
import selectors
import socket
import subprocess
import sys
import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal
from unittest.mock import patch

from rollmill.cluster.link import Fleet, LocalFleet
from rollmill.sweep.plan import Plan
from rollmill.threads import abandonable
from rollmill_envs.errors import InfrastructureError, InputError

_CONNECT_S = 10
_ON_A_NODE = "run rollmill on one of the cluster's nodes, or send it there with `ray job submit`"
_LEAVE_S = 3.0
_LEAVING = "rollmill-leaving-ray"
_PATIENT = {"RAY_gcs_rpc_server_reconnect_timeout_s": "1000000"}
"""Or Ray kills this process a minute after losing its head. The fleet notices sooner, and stops only the run."""
_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # listen on loopback, on Linux too
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",  # other users of this machine can reach loopback
    "RAY_worker_niceness": "0",  # at Ray's 15, workers starve on a busy machine and their calls bunch
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # tools keep the user's GPUs
}


class _Connection:
    """A process has one connection to Ray, which all of its sweeps share."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._undo = ExitStack()

    def join(self, address: str | None, given_up: threading.Event) -> Literal["embedded", "joined", "guest"]:
        """A guest uses a connection that the program, such as a trainer, had made before."""
        with self._lock:
            if not self._users:
                _await_leaving()
                self._kind: Literal["embedded", "joined", "guest"] = "joined" if address else "embedded"
                if "ray" in sys.modules and sys.modules["ray"].is_initialized():
                    self._kind = "guest"
                else:
                    self._undo.enter_context(_join(address) if address else _embed(given_up))
            self._users += 1
            return self._kind

    def leave(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


_connection = _Connection()
lost_its_cluster = threading.Event()
"""Set once Ray could not be shut down."""


def _await_leaving() -> None:
    for thread in threading.enumerate():
        if thread.name == _LEAVING:
            thread.join(_CONNECT_S)
            if thread.is_alive():
                raise InfrastructureError("Ray cannot let go of a cluster that lost its head: resume in a new process")


@asynccontextmanager
async def open_fleet(plan: Plan, address: str | None, scratch: Path | None = None) -> AsyncIterator[Fleet]:
    """A worker in this process keeps in `scratch` what must outlive its crash."""
    run = plan.job.run
    if run.workers == 0:
        if address or run.isolation == "process":
            needs = "--address" if address else "run.isolation: process"
            raise InputError(f"run.workers: 0 runs every trial in this process, which rules out {needs}")
        yield LocalFleet(scratch)
        return
    address, given_up = address or os.environ.get("RAY_ADDRESS"), threading.Event()
    joining = asyncio.ensure_future(asyncio.to_thread(_connection.join, address, given_up))
    try:
        kind = await asyncio.shield(joining)
        from rollmill.cluster.ray_fleet import RayFleet

        fleet = await abandonable(partial(RayFleet, plan, shared=kind != "embedded", may_grow=kind == "joined"))
        try:
            yield fleet
        finally:
            with suppress(TimeoutError):
                await asyncio.wait_for(abandonable(fleet.release), _LEAVE_S)
    finally:
        given_up.set()
        await asyncio.wait([joining])
        if not joining.exception():
            await asyncio.to_thread(_connection.leave)


def _join(address: str) -> AbstractContextManager[None]:
    if "://" in address:
        raise InputError(f"--address takes the head's HOST:PORT, or auto, not {address}: {_ON_A_NODE}")
    host, _, port = address.rpartition(":")
    if port.isdecimal():
        try:  # Ray would go on trying for ten minutes
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_S).close()
        except (OSError, OverflowError) as error:
            raise InputError(f"cannot reach a Ray cluster at {address}: {error}") from error
    from ray._private.services import find_node_ids

    deadline = time.monotonic() + _CONNECT_S
    while not find_node_ids():
        if time.monotonic() > deadline:
            raise InputError(f"no Ray node runs on this machine: {_ON_A_NODE}")
        time.sleep(0.5)
    return _connect(address)


@contextmanager
def _variables(values: dict[str, str]) -> Iterator[None]:
    """Set these for a while. Other variables that change meanwhile stay changed."""
    with ExitStack() as stack:
        for name, value in values.items():
            old = os.environ.get(name)
            stack.callback(os.environ.pop, name) if old is None else stack.callback(os.environ.update, {name: old})
            os.environ[name] = value
        yield


@contextmanager
def _connect(address: str, node_ip: str | None = None) -> Iterator[None]:
    import ray

    print_logs = ray._private.worker.print_worker_logs

    def to_stderr(data: Any, _: object, *options: Any) -> None:
        """Ray prints news of nodes and of the autoscaler on stdout, which is for results."""
        print_logs(data, sys.stderr, *options)

    with (
        # Under `uv run`, Ray would upload the working directory and rebuild the environment.
        patch.object(ray._private.ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        # It would answer SIGTERM, on which a run stops cleanly, with the stack dump of a crash.
        patch.object(ray._private.ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
        _variables(_PATIENT),
    ):
        try:
            ray.init(address, logging_level=logging.ERROR, _node_ip_address=node_ip)
        except (ConnectionError, ValueError, RuntimeError, ray.exceptions.AuthenticationError) as error:
            raise InputError(f"cannot join the Ray cluster at {address}: {error}") from error
    with patch.object(ray._private.worker, "print_worker_logs", to_stderr):
        try:
            yield
        finally:
            leaving = threading.Thread(target=ray.shutdown, name=_LEAVING, daemon=True)
            leaving.start()
            leaving.join(_LEAVE_S)
            if leaving.is_alive():  # it waits for a head that is gone, as would Ray's second try at exit
                atexit.unregister(ray.shutdown)
                lost_its_cluster.set()


@contextmanager
def _embed(given_up: threading.Event) -> Iterator[None]:
    private = _PRIVATE | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with ExitStack() as stack:
        head = subprocess.Popen(
            [sys.executable, "-P", "-m", "rollmill.cluster.head"],
            env=os.environ | private,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        stack.enter_context(head)
        from ray._private import ray_constants
        from ray._private.authentication_test_utils import reset_auth_token_state

        assert head.stdout
        with selectors.DefaultSelector() as output:
            output.register(head.stdout, selectors.EVENT_READ)
            while not output.select(0.05):
                if given_up.is_set():
                    raise InfrastructureError("stopped while Ray was starting")
        address = head.stdout.readline().strip()
        if not address:
            raise InfrastructureError("Ray did not start; `--set run.workers=0` runs without it")
        # This process gets the same settings for as long as it is connected. Ray read some of them on import.
        stack.callback(reset_auth_token_state)
        stack.enter_context(_variables(private))
        reset_auth_token_state()
        stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        stack.enter_context(_connect(address, "127.0.0.1"))
        yield
