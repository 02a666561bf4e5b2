"""The process that owns the embedded Ray cluster. It takes the cluster down when its standard input closes.

That happens however the driver ends. Being apart also keeps the cluster out of the terminal's Ctrl-C.
"""

import os
import shutil
import signal
import sys
import tempfile
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil

_OBJECT_STORE_BYTES = 512 << 20
"""Only batches in transit pass through it."""
_INLINE_BYTES = 2 << 20
"""A smaller report travels in the reply itself, which spares several messages to the object store."""
_CLEAN_UP_S = 1.0


def main() -> None:
    if sys.argv[1:]:
        _outlive_driver(Path(sys.argv[1]))
    # Not under TMPDIR, which may be too long for the sockets that Ray puts there.
    scratch = Path(tempfile.mkdtemp(prefix="rollmill-", dir="/tmp"))
    # A thread, so that a driver that goes during start-up is noticed at once.
    threading.Thread(target=_outlive_driver, args=(scratch,)).start()
    try:
        print(_start(scratch), flush=True)
        # Only waiting is left, for which the same process can do without the 80 MB that Ray's modules take.
        os.execv(sys.executable, [*sys.orig_argv, str(scratch)])
    except Exception:
        traceback.print_exc()
        _take_down(scratch)


def _outlive_driver(scratch: Path) -> None:
    sys.stdin.read()
    _take_down(scratch)


def _take_down(scratch: Path) -> None:
    try:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # a start that is cut short would complain
        family = psutil.Process().children(recursive=True)
        # One with a session of its own, such as a program's supervisor, cleans up once its worker has gone.
        ours = []
        for process in family:
            with suppress(psutil.Error, OSError):
                if os.getsid(process.pid) == os.getsid(0):
                    process.kill()
                    ours.append(process)
        for process in psutil.wait_procs(set(family) - set(ours), timeout=_CLEAN_UP_S)[1]:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(family, timeout=0.1)
        shutil.rmtree(scratch, ignore_errors=True)
    finally:
        os.killpg(0, signal.SIGKILL)


def _start(scratch: Path) -> str:
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    # Ray's API server asks cloud metadata addresses who hosts it, even with the dashboard and usage reports off.
    # We need nothing from it. Should Ray rename the method, this stops us before anything is asked.
    patch.object(Node, "start_api_server").start()
    lean: dict[str, Any] = {
        "enable_metrics_collection": False,
        "task_events_report_interval_ms": 0,
        "free_objects_period_milliseconds": 0,  # each batch then reuses the pages of the last
        "max_direct_call_object_size": _INLINE_BYTES,
        # A spare process that Ray started ahead for a worker keeps waking, so it goes once workers have had their pick.
        "num_workers_soft_limit": 0,
        "idle_worker_killing_time_threshold_ms": 3000,
    }
    parameters = RayParams(
        node_ip_address="127.0.0.1",
        temp_dir=str(scratch),
        num_gpus=0,
        resources={"TPU": 0},  # finding one would also ask a metadata address
        object_store_memory=_OBJECT_STORE_BYTES,
        include_dashboard=False,
        no_monitor=True,
        _system_config=lean,
    )
    return str(Node(parameters, head=True, shutdown_at_exit=False, spawn_reaper=False).address)


if __name__ == "__main__":
    main()
