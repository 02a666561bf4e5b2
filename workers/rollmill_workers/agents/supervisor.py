"""Runs one program in a new folder, and leaves neither behind. It is run as a script, on the standard library alone.

It reads the command and the variables as one line of JSON. Once the program ends or standard input closes, as it does
however the worker ends, it stops every descendant. Then it writes the exit status to the descriptor in its argument.
"""

import ctypes
import json
import os
import select
import signal
import sys
import tempfile
from contextlib import suppress

_PR_SET_CHILD_SUBREAPER = 36


def main() -> None:
    report = int(sys.argv[1])
    os.set_inheritable(report, False)
    if not (line := sys.stdin.buffer.readline()).endswith(b"\n"):
        return
    command, variables = json.loads(line)
    with tempfile.TemporaryDirectory(prefix="rollmill-agent-", ignore_cleanup_errors=True) as folder:
        os.chdir(folder)
        # Either of two can finish the job, since one may be killed outright, as Ray kills a worker's children.
        _adopt_orphans()
        if inner := os.fork():
            os.waitpid(inner, 0)
            _stop_descendants()
            return
        _adopt_orphans()
        outcome = _run(command, variables | {"PWD": folder})
    with suppress(BrokenPipeError):
        os.write(report, json.dumps(outcome).encode())
    os._exit(0)


def _adopt_orphans() -> None:
    if sys.platform == "linux":  # daemons, too, then become this process's children
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _run(command: list[str], variables: dict[str, str]) -> int | str | None:
    """The exit status, or why the program could not start, or None if it was stopped."""
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    os.environ["PATH"] = variables.get("PATH", os.defpath)
    no_input = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)]
    try:
        program = os.posix_spawnp(
            command[0], command, variables, file_actions=no_input, setsid=True, setsigdef=[signal.SIGPIPE]
        )
    except (OSError, ValueError) as error:
        return str(error)
    try:
        while 0 not in select.select([0, woken], [], [])[0] and set(os.read(woken, 1024)) == {signal.SIGCHLD}:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == program:
                    return os.waitstatus_to_exitcode(ended[1])
        return None
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(program, signal.SIGKILL)
        _stop_descendants()


def _stop_descendants() -> None:
    with suppress(ChildProcessError):  # none is left
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            for child in _children():
                with suppress(ProcessLookupError, PermissionError):
                    os.kill(child, signal.SIGKILL)
            os.wait()


def _children() -> list[int]:
    found = []
    for name in filter(str.isdecimal, os.listdir("/proc") if sys.platform == "linux" else ()):
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(name))
    return found


if __name__ == "__main__":
    main()
