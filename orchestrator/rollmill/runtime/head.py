"""The process that owns the embedded Ray cluster. It takes the cluster down when its standard input closes.

That happens however the driver ends. Being apart also keeps the cluster out of the terminal's Ctrl-C.
"""

import os
import shutil
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

_OBJECT_STORE_BYTES = 512 << 20
"""Only batches in transit pass through it."""


def main() -> None:
    # Not under TMPDIR, which may be too long for the sockets that Ray puts there.
    scratch = Path(tempfile.mkdtemp(prefix="rollmill-", dir="/tmp"))
    try:
        address = _start(scratch)
        print(address, flush=True)
        sys.stdin.read()
    finally:
        family = psutil.Process().children(recursive=True)
        for process in family:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(family, timeout=0.2)
        shutil.rmtree(scratch, ignore_errors=True)
        if sys.exception() is None:
            os.killpg(0, signal.SIGKILL)


def _start(scratch: Path) -> str:
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    # Ray's API server asks cloud metadata addresses who hosts it, even with the dashboard and usage reports off.
    # We need nothing from it. Should Ray rename the method, this stops us before anything is asked.
    assert Node.start_api_server
    Node.start_api_server = lambda *args, **kwargs: None  # type: ignore[method-assign]
    parameters = RayParams(
        node_ip_address="127.0.0.1",
        temp_dir=str(scratch),
        num_gpus=0,
        resources={"TPU": 0},  # finding one would also ask a metadata address
        object_store_memory=_OBJECT_STORE_BYTES,
        include_dashboard=False,
        no_monitor=True,
        _system_config={"enable_metrics_collection": False, "task_events_report_interval_ms": 0},
    )
    return str(Node(parameters, head=True, shutdown_at_exit=False, spawn_reaper=False).address)


if __name__ == "__main__":
    main()
