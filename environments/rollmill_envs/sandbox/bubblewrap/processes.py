"""A sandbox's processes, as its own /proc shows them."""

import os
import resource
import signal
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from rollmill_envs.sandbox.settings import Sandbox

_PAGE = resource.getpagesize()
_TICK_S = 1 / os.sysconf("SC_CLK_TCK")
_MOST_FILES = 4096


class Process(NamedTuple):
    parent: str
    is_alive: bool
    is_runnable: bool
    threads: int
    cpu_s: float
    """Its own, and that of the children it has waited for."""
    resident: int


class Processes:
    def __init__(self, pid: int) -> None:
        """`pid` is the host's for the first of them. The others are named as they know each other."""
        self._pid = pid
        self._first = os.open(f"/proc/{pid}", os.O_RDONLY)
        """It stays that process's, whoever gets the pid next."""
        self._cpu_s = 0.0
        self._waits: dict[str, int] = {}

    def limit(self, sandbox: Sandbox) -> None:
        """Only now, since a limit on processes that was set before the namespace would count all sandboxes together."""
        limits = {
            resource.RLIMIT_NPROC: sandbox.processes,
            resource.RLIMIT_DATA: sandbox.memory_mb << 20,
            resource.RLIMIT_FSIZE: (sandbox.disk_mb << 21) + _PAGE,
            resource.RLIMIT_NOFILE: _MOST_FILES,
            resource.RLIMIT_CORE: 0,
        }
        for kind, most in limits.items():
            allowed = resource.getrlimit(kind)[1]
            most = most if allowed == resource.RLIM_INFINITY else min(most, allowed)
            resource.prlimit(self._pid, kind, (most, most))
        with suppress(OSError), open(f"/proc/{self._pid}/oom_score_adj", "w") as file:
            file.write("1000")  # A machine without memory ends these before it ends a worker.

    def _read(self, path: str) -> bytes:
        descriptor = os.open(f"root/proc/{path}", os.O_RDONLY, dir_fd=self._first)
        try:
            return os.read(descriptor, 4096)
        finally:
            os.close(descriptor)

    def _list(self, path: str = "") -> list[str]:
        with suppress(FileNotFoundError, ProcessLookupError, PermissionError):  # It has just ended.
            return list(filter(str.isdecimal, os.listdir(f"/proc/self/fd/{self._first}/root/proc/{path}")))
        return []

    def all(self) -> dict[str, Process]:
        found = {}
        for pid in self._list():
            with suppress(FileNotFoundError, ProcessLookupError, PermissionError, IndexError):
                fields = self._read(f"{pid}/stat").rpartition(b")")[2].split()
                threads, cpu_s = int(fields[17]), sum(map(int, fields[11:15])) * _TICK_S
                is_alive = fields[0] != b"Z" or threads > 1
                resident = int(fields[21]) * _PAGE
                found[pid] = Process(fields[1].decode(), is_alive, fields[0] == b"R", threads, cpu_s, resident)
        return found

    def private_bytes(self, pids: Iterable[str]) -> int:
        """Quick, but it counts pages again for each fork that still shares them."""
        total = 0
        for pid in pids:
            with suppress(OSError, ValueError):
                _, resident, shared, *_ = map(int, self._read(f"{pid}/statm").split())
                total += (resident - shared) * _PAGE
        return total

    def exact_bytes(self, pids: Iterable[str]) -> int:
        total = 0
        for pid in pids:
            with suppress(OSError):
                lines = self._read(f"{pid}/smaps_rollup").splitlines()
                total += sum(int(line.split()[1]) << 10 for line in lines if line.startswith((b"Pss_A", b"Pss_Sh")))
        return total

    def since_last_time(self, processes: dict[str, Process]) -> tuple[float, float]:
        """The seconds of CPU that they have used, and the longest that any has waited for a core."""
        waits = {}
        for pid, process in processes.items():
            for task in self._list(f"{pid}/task") if process.threads > 1 else [pid]:
                with suppress(OSError, IndexError):
                    waits[task] = int(self._read(f"{pid}/task/{task}/schedstat").split()[1])
        longest_s = max((wait - self._waits.get(task, 0) for task, wait in waits.items()), default=0) / 1e9
        cpu_s = sum(process.cpu_s for process in processes.values())
        used_s, self._cpu_s, self._waits = max(0.0, cpu_s - self._cpu_s), cpu_s, waits
        return used_s, max(0.0, longest_s)

    def newer(self, older: Collection[str]) -> list[str]:
        """All but the first, these, and their descendants."""
        processes, found = self.all(), []
        for pid, process in processes.items():
            above, steps = pid, 0
            while above in processes and above not in older and (steps := steps + 1) <= len(processes):
                above = processes[above].parent
            if pid != "1" and process.is_alive and above not in older:
                found.append(pid)
        return found

    def kill_these(self, pids: Iterable[str]) -> None:
        for pid in pids:
            with suppress(FileNotFoundError, ProcessLookupError):
                descriptor = os.open(f"root/proc/{pid}", os.O_RDONLY, dir_fd=self._first)
                try:
                    signal.pidfd_send_signal(descriptor, signal.SIGKILL)
                finally:
                    os.close(descriptor)

    def kill(self) -> None:
        """The kernel ends the others with the first."""
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._first, signal.SIGKILL)

    def close(self) -> None:
        os.close(self._first)


def kills_for_memory() -> int:
    """How many processes the kernel has ended for want of memory: in this container if it says, or on the machine."""
    for path in ("/sys/fs/cgroup/memory.events", "/proc/vmstat"):
        with suppress(OSError, IndexError), open(path, "rb") as file:
            return int(file.read().split(b"oom_kill ")[1].split()[0])
    return 0


def refused_forks() -> int:
    """A count that rises when a control group, as of a container, refuses a fork. A sandbox's own limit does not."""
    total = 0
    for path in _fork_counters():
        with suppress(OSError, IndexError):
            total += int(path.read_bytes().split()[1])
    return total


@cache
def _fork_counters() -> list[Path]:
    """Those of this process's group and of all above it, since kernels differ in which one counts a refusal."""
    found = []
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, own = line.split(":", 2)
            if controller in ("", "pids"):
                found += [Path(f"/sys/fs/cgroup/{controller}{at}/pids.events") for at in (own, *Path(own).parents)]
    return list(filter(os.path.exists, dict.fromkeys(found)))
