"""A sandbox's first process: a shell that starts one command at a time, and whose end is the end of them all.

Nothing in the sandbox can signal it, and starting a command costs only its fork.
"""

import asyncio
import re
import shlex
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from itertools import count

from rollmill_envs.sandbox.backend import CommandResult, Limit, SandboxError
from rollmill_envs.sandbox.bubblewrap import view
from rollmill_envs.sandbox.bubblewrap.helpers import CHANNEL, Helper, program, with_default_signals
from rollmill_envs.sandbox.bubblewrap.layers import IO
from rollmill_envs.sandbox.bubblewrap.pipe import Pipe
from rollmill_envs.sandbox.bubblewrap.processes import Processes, kills_for_memory, refused_forks
from rollmill_envs.sandbox.bubblewrap.space import Space
from rollmill_envs.sandbox.settings import Sandbox
from rollmill_envs.sandbox.usage import held

_LOOK_S, _IDLE_LOOK_S = 0.2, 10.0
_START_S = 120
_KILLED, _TIMED_OUT = 137, 124
_SHELL_BYTES = 1 << 19
_MOST_HELD_PIPES = 16
_KILL_ROUNDS, _GRACE_S = 10, 30
_CROWDED = 0.9
_STATUS = re.compile(r"<(\d+)>\n\Z")

_numbers = count()


class _Clock:
    """A command's time, without that in which the machine ran others. Crowding out its own processes does count."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self._looked_at = timeout, time.monotonic()
        self._passed_s = self._used_s = self._ready_s = self._runnable_s = 0.0

    def add(self, used_s: float, ready_s: float, is_runnable: bool) -> None:
        now = time.monotonic()
        # A worker that was held up has not been reading the command's output.
        passed_s = min(now - self._looked_at, 5 * _LOOK_S)
        self._passed_s += passed_s
        self._runnable_s += passed_s * is_runnable
        self._looked_at, self._used_s, self._ready_s = now, self._used_s + used_s, self._ready_s + ready_s

    @property
    def waited_s(self) -> float:
        # The kernel forgets the waits of a process that ends between two looks, so those are sampled.
        ready_s = max(self._ready_s, self._runnable_s - self._used_s)
        return max(0.0, min(ready_s, self._passed_s - self._used_s))

    @property
    def left_s(self) -> float:
        return self._timeout - self._passed_s + self.waited_s


class Shell:
    def __init__(self, sandbox: Sandbox, space: Space, helper: Helper, processes: Processes) -> None:
        self._sandbox, self._space, self._helper, self._processes = sandbox, space, helper, processes
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self.clock: _Clock | None = None
        """Of the command under way."""
        self._limit: Limit | None = None
        self._background: set[str] = set()
        self._left_behind: tuple[set[str], int] = set(), 0
        """The background processes as the last command ended, and the machine's kills for memory until then."""
        self._signalled: set[str] = set()
        self._held_pipes: list[Pipe] = []
        self._rounds = 0
        self._running = asyncio.Lock()
        self._was_alone = True
        """Of other processes, dead ones too, the last look found none."""
        self._closed = False
        self.is_killed = False

    @classmethod
    async def start(cls, sandbox: Sandbox, space: Space, *, grading: bool, mounts: Mapping[str, str]) -> "Shell":
        options, processes = view.options(sandbox, grading=grading, mounts=mounts), None
        with space.entering(as_owner=True) as enter:
            command = [*enter, program("bwrap"), "--info-fd", CHANNEL, *options, "/bin/sh", "-s"]
            helper = Helper([*with_default_signals(), *command])
            try:
                async with asyncio.timeout(_START_S):
                    pid = await helper.child()
                    with suppress(FileNotFoundError, ConnectionError):  # It has failed, and says why.
                        processes = Processes(pid)
                        await helper.send(b"umask 022; trap : INT; echo '<0>'\n")
                    await helper.until(b"<0>\n")
                assert processes
                processes.limit(sandbox)
                return cls(sandbox, space, helper, processes)
            except BaseException as error:
                if processes:
                    processes.kill()
                    processes.close()
                await helper.end()
                if isinstance(error, EOFError | TimeoutError):
                    raise SandboxError(f"The sandbox's shell could not start: {str(error) or 'no answer'}") from None
                raise

    @property
    def is_idle(self) -> bool:
        return self.is_killed or not (self._background or self._running.locked())

    async def run(self, script: str, variables: Mapping[str, str], timeout: float, stdin: bytes) -> CommandResult:
        """`script` is the line that becomes the command."""
        name, folder, pipes = next(_numbers), self._space.folder / "io", []
        exported = shlex.join(f"{key}={value}" for key, value in {**view.variables(self._sandbox), **variables}.items())
        source = f"{IO}/{name}.0" if stdin else "/dev/null"
        line = f"(cd {shlex.quote(self._sandbox.workdir)} || exit 1; unset OLDPWD; export {exported}; {script})"
        line += f' <{source} >{IO}/{name}.1 2>{IO}/{name}.2; echo "<$?>"\n'
        async with self._running:
            if self._closed:
                return CommandResult("", "", _KILLED)
            try:
                if stdin:
                    (folder / f"{name}.0").write_bytes(stdin)
                    (folder / f"{name}.0").chmod(0o444)
                for stream in (1, 2):
                    on_flood = partial(self._stop_command, "output")
                    pipes.append(Pipe(folder / f"{name}.{stream}", self._sandbox.output_kb << 10, on_flood))
                kills, forks = self._kills_so_far(), refused_forks()
                status = await self._status(line.encode(errors="replace"), timeout)
                while self._limit and not self.is_killed and self._processes.newer(self._background):
                    self._stop_command(self._limit)
                    await asyncio.sleep(0.02)
                stdout, stderr = (pipe.finish() for pipe in pipes)
            except BaseException:
                self._kill()  # The command may be under way, and its status would pass for the next one's.
                raise
            finally:
                self.clock = None
                self._hold(pipes)
                for stream in range(3):
                    (folder / f"{name}.{stream}").unlink(missing_ok=True)
        self._look()
        limit, self._limit = self._limit, None
        self._left_behind = self._background, kills
        # The kernel does not say whom it struck, and a pipe, a script or a test runner hides its child's status.
        if limit != "memory":
            if kills_for_memory() > kills:
                raise SandboxError("While a command ran, the machine killed processes, since it had no memory left.")
            if refused_forks() > forks:
                raise SandboxError("While a command ran, the machine had no room for another process.")
        status = _TIMED_OUT if limit == "time" else _KILLED if limit else status
        return CommandResult(stdout, stderr, status, limit, any(pipe.is_cut for pipe in pipes))

    def _kills_so_far(self) -> int:
        """Without any since the last command, if a process that it left in the background may have been among them."""
        background, kills = self._left_behind
        if background and not background <= {pid for pid, one in self._processes.all().items() if one.is_alive}:
            return kills
        return kills_for_memory()

    async def _status(self, line: bytes, timeout: float) -> int:
        self.clock, self._limit, self._rounds = _Clock(timeout), None, 0
        self._signalled.clear()
        self._look_in(min(_LOOK_S, timeout))
        try:
            await self._helper.send(line)
            while not (found := _STATUS.search(await self._helper.until(b">\n"))):
                pass
        except (EOFError, ConnectionError) as said:
            status = await self._helper.wait()
            if not self.is_killed:
                if status < 0 or status == _KILLED:
                    raise SandboxError("The sandbox was killed from outside, perhaps for want of memory.") from None
                if self._was_alone and "fork" in str(said):
                    raise SandboxError(f"The machine has no room for another process: {said}") from None
                self._limit = "processes"  # A shell that cannot fork exits.
            self.is_killed = True
            return _KILLED
        return int(found[1])

    def _hold(self, pipes: list[Pipe]) -> None:
        self._held_pipes = [pipe for pipe in (*self._held_pipes, *pipes) if pipe.is_open]
        while len(self._held_pipes) > _MOST_HELD_PIPES:
            self._held_pipes.pop(0).close()

    def _look_in(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(max(seconds, 0.01), self._look)

    def _look(self) -> None:
        """Enforce the limits that the kernel cannot, and note the memory."""
        if self.is_killed:
            return
        self._look_in(_LOOK_S)  # also if this look fails
        processes = self._processes.all()
        self._was_alone = len(processes) <= 1
        for pipe in self._held_pipes:
            pipe.drain()
        self._space.measure()
        held[self] = _SHELL_BYTES + self._processes.private_bytes(processes.keys() - {"1"})
        seconds, most = self._processes.since_last_time(processes), self._sandbox.memory_mb << 20
        if sum(one.resident for one in processes.values()) > most and self._processes.exact_bytes(processes) > most:
            self._limit = "memory"
            self._kill()
        elif self.clock:
            self.clock.add(*seconds, any(one.is_runnable for one in processes.values()))
            if self._limit or self.clock.left_s <= 0:
                self._stop_command(self._limit or "time")
            elif self.clock.left_s < _LOOK_S:
                self._look_in(self.clock.left_s)
        elif sum(one.threads for one in processes.values() if one.is_alive) > self._sandbox.processes * _CROWDED:
            self._limit = "processes"  # or the next command could hardly start
            self._kill()
        else:
            self._background = {pid for pid, one in processes.items() if one.is_alive and pid != "1"}
            if not self._background:
                self._look_in(_IDLE_LOOK_S)

    def _stop_command(self, limit: Limit) -> None:
        """What earlier commands left in the background goes on, unless this one's processes keep coming."""
        if self.clock is None or self.is_killed:
            return
        if not self._background or self._rounds > _KILL_ROUNDS or self.clock.left_s < -_GRACE_S:
            self._kill()
        elif newer := self._processes.newer(self._background):
            self._rounds += not self._signalled.issuperset(newer)
            self._signalled.update(newer)
            self._processes.kill_these(newer)
        elif not self._limit:
            return  # It has just ended.
        self._limit = self._limit or limit

    def _kill(self) -> None:
        if not self.is_killed:
            self.is_killed = True
            self._processes.kill()

    async def stop(self) -> None:
        self._kill()
        if self._timer:
            self._timer.cancel()
        async with self._running:
            await self._helper.wait()  # Bubblewrap ends after the shell, and that after all the others.
            if not self._closed:
                self._closed = True
                held.pop(self, None)
                self._processes.close()
                for pipe in self._held_pipes:
                    pipe.close()
                await self._helper.end()
