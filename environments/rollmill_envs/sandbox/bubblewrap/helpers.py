"""Starting and awaiting the host's programs that make a sandbox."""

import asyncio
import json
import os
import shutil
import signal
import socket
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from functools import cache

from rollmill_envs.sandbox.backend import SandboxError
from rollmill_envs.sandbox.bubblewrap.group import group

NOBODY = 65534
_ENDING_S = 10
CHANNEL = "(channel)"
_OFTEN_IGNORED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
_PACKAGES = {"bwrap": "bubblewrap", "nsenter": "util-linux"}


def owner() -> tuple[int, int]:
    """Who commands are on the host. Never root, whom no limit on processes binds and who owns the host's files."""
    return (os.geteuid(), os.getegid()) if os.geteuid() else (NOBODY, NOBODY)


@cache
def program(name: str) -> str:
    if path := shutil.which(name):
        return path
    raise SandboxError(f"{name} is not installed. On Debian or Ubuntu: apt install {_PACKAGES.get(name, name)}")


def with_default_signals() -> list[str]:
    """What goes before a command, if it would inherit an ignored signal, as under `nohup` or a script's `&`."""
    ignores = any(signal.getsignal(number) is signal.SIG_IGN for number in _OFTEN_IGNORED)
    return [program("env"), "--default-signal"] if ignores else []


async def readable(descriptor: int) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)


class Helper:
    """A child process whose input, output and errors are all one socket, which closes however the worker ends."""

    __slots__ = ("channel", "process")

    def __init__(self, command: Sequence[str]) -> None:
        """Each CHANNEL in the command becomes a further descriptor for that socket."""
        self.channel, theirs = socket.socketpair()
        self.channel.setblocking(False)
        further: dict[int, int] = {}
        number = None
        try:
            number = group.join()
            for at, word in enumerate(command):
                if word is CHANNEL:
                    further[at] = os.dup(theirs.fileno())
            # Not asyncio's, which copies a large worker's page tables for each start.
            self.process = subprocess.Popen(
                [str(further.get(at, word)) for at, word in enumerate(command)],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=theirs.fileno(),
                pass_fds=list(further.values()),
                cwd="/",
                env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"},
                process_group=number,
            )
        except BaseException:
            self.channel.close()
            if number:
                group.leave()
            raise
        finally:
            theirs.close()
            for descriptor in further.values():
                os.close(descriptor)

    async def send(self, data: bytes) -> None:
        await asyncio.get_running_loop().sock_sendall(self.channel, data)

    async def until(self, ending: bytes) -> str:
        """What it says up to `ending`. Raises EOFError, with what it said, if it ends first."""
        said = b""
        while not said.endswith(ending):
            await readable(self.channel.fileno())
            try:
                block = self.channel.recv(4096)
            except ConnectionResetError:
                block = b""
            if not block:
                raise EOFError(said.decode(errors="replace").strip())
            said = (said + block)[-4096:]
        return said.decode(errors="replace")

    async def child(self) -> int:
        """The pid that bubblewrap reports under `--info-fd`."""
        said = await self.until(b"}\n")
        return int(json.loads(said[said.index("{") : said.index("}") + 1])["child-pid"])

    async def wait(self) -> int:
        if self.process.poll() is None:
            descriptor = os.pidfd_open(self.process.pid)
            try:
                await readable(descriptor)
            finally:
                os.close(descriptor)
        return self.process.wait()

    async def end(self) -> None:
        """It gets the end of its input, and time to act on that. Killing bubblewrap could strand its child."""
        if self.channel.fileno() < 0:
            return
        try:
            with suppress(OSError):
                self.channel.shutdown(socket.SHUT_WR)
            with suppress(TimeoutError):
                async with asyncio.timeout(_ENDING_S):
                    await self.wait()
        finally:
            self.process.kill()
            self.channel.close()
            group.leave()


async def run_helper(command: Sequence[str], failure: str) -> None:
    helper = Helper(command)
    try:
        await helper.until(b"\0")
    except EOFError as said:
        if await helper.wait():
            raise SandboxError(f"{failure}: {said}") from None
    finally:
        await helper.end()
