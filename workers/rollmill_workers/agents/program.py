"""`agent.command`: a program as the agent. It reaches its trial through the gateway."""

import asyncio
import math
import os
import re
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakKeyDictionary

from rollmill_envs.blocking.calls import queueing
from rollmill_envs.content import as_text, with_names
from rollmill_envs.running.failures import OUTAGE_TYPES
from rollmill_envs.running.sandboxed import sandbox_of
from rollmill_envs.sandbox.backend import CommandResult
from rollmill_envs.secret_filter import hide_in_error
from rollmill_workers.agents.final_reply import final_reply
from rollmill_workers.agents.mounts import OF_THE_HOST, needed_paths, on_the_host
from rollmill_workers.agents.processes import KEPT_BYTES, Processes
from rollmill_workers.agents.sandboxed import SandboxedProcesses
from rollmill_workers.gateway.clock import LOOK_S
from rollmill_workers.gateway.session import Session
from rollmill_workers.trial.api import Trial
from rollmill_workers.trial.crashes import AGENT_ERROR, AgentFailed
from rollmill_workers.trial.events import NONE, End

_INHERITED = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|TERM|TZ|TMPDIR|LANG|LANGUAGE|LC_\w+|VIRTUAL_ENV|CONDA_PREFIX|PYTHONPATH|PYTHONHOME"
    r"|LD_LIBRARY_PATH|NODE_PATH|JAVA_HOME|SSL_CERT_(FILE|DIR)"
)
"""A list of what is safe, since any other variable may hold a key."""
_QUIET = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "DO_NOT_TRACK": "1"}
"""Without the first, that framework uploads each conversation to OpenAI."""
_PLACEHOLDER = re.compile(r"(?<!\$)\{(\w+)\}")
_RAISED = r"^[ |]*(?:\w+\.)*"
_OUTAGE_NAMES = "|".join([*sorted(OUTAGE_TYPES), r"\w*Timeout(Error)?|\w*[Cc]onnect\w*Error|RemoteProtocolError"])
_OUTAGE = re.compile(
    rf"{_RAISED}(({_OUTAGE_NAMES})\b|(?i:McpError: .*timed out))|http\w+\.(Read|Write)Error|ECONN(RESET|REFUSED)"
    r"|Cannot allocate memory|No space left|Too many open files",
    re.MULTILINE,
)
"""What a program that crashed says on stderr, where a function would have raised it."""
_MISSING = re.compile(rf"{_RAISED}(ModuleNotFoundError|ImportError)\b|Cannot find (module|package)", re.MULTILINE)
_OF_A_LIMIT = re.compile(r"MemoryError|TimeoutExpired|Cannot allocate memory|No space left|Too many open files")
_NOT_MOUNTED = re.compile(r"No such file|Permission denied|Read-only file system|[Cc]an(no|')t open")
_UNCHAINED_TRACEBACK = re.compile(
    r"(?<!exception:\n\n)(?<!occurred:\n\n)^(  \+ Exception Group )?Traceback \(most", re.MULTILINE
)
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
_KILLED = {None, *(-number for number in _FROM_OUTSIDE), *(128 + number for number in _FROM_OUTSIDE)}
_NOT_STARTED = (126, 127)
"""A shell's, for a command that it cannot run or find."""
_SHOWN_CHARS = 4000
_STARTING_S = 10.0

_starting: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakKeyDictionary()


async def agent(
    trial: Trial,
    command: list[str],
    env: dict[str, str],
    folder: str,
    timeout: float | None = None,
    mounts: list[str] | None = None,
) -> str | None:
    try:
        return await _run(trial, command, env, folder, timeout, mounts or [])
    except Exception as error:  # none of this code is the agent's
        raise AgentFailed(f"The agent's program could not be run: {error!r}") from error


async def _run(
    trial: Trial, command: list[str], env: dict[str, str], folder: str, timeout: float | None, mounts: list[str]
) -> str | None:
    session = trial.gateway
    assert isinstance(session, Session)
    offered = _offered(trial, session)
    values = offered | {"python": sys.executable, "dir": folder}

    def filled(text: str) -> str:
        return _PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), text)

    variables = _QUIET | offered | {name: filled(value) for name, value in env.items()}
    processes: Processes | SandboxedProcesses
    async with _turn_to_start(session):
        if sandbox := sandbox_of(session.episode.env):
            command, files = on_the_host(command, has_root=bool(sandbox.settings.root))
            files += [value for value in env.values() if value.startswith(OF_THE_HOST)]
            paths = needed_paths(map(filled, files), (os.path.join(folder, filled(path)) for path in mounts))
            with queueing(session.episode.watch):
                processes = await SandboxedProcesses.start(sandbox, session, [*map(filled, command)], variables, paths)
                session.clock.look()
        else:
            inherited = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
            processes = Processes(list(map(filled, command)), inherited | variables)
        session.stop_program = lambda: _stop(processes, session)
        limit = _Limit(session, processes, timeout)
        while limit.has_time() and session.clock.own_s < _STARTING_S and not session.heard_from.is_set():
            if (await asyncio.wait([processes.ended], timeout=LOOK_S / 5))[0]:
                break
    while not (await asyncio.wait([processes.ended], timeout=LOOK_S))[0]:
        if not limit.has_time():
            session.episode.agent_ended(End("timeout"))
            return None
    await processes.stop()
    if session.closed:
        return None
    if isinstance(processes, SandboxedProcesses):
        return _ending_in_sandbox(processes.result, session)
    return _ending(processes, session, command[0])


def _offered(trial: Trial, session: Session) -> dict[str, str]:
    def said(role: str) -> str:
        return "\n\n".join(as_text(one["content"]) for one in with_names(trial.messages) if one["role"] == role)

    return {
        "OPENAI_BASE_URL": session.base_url,
        "OPENAI_API_BASE": session.base_url,
        "OPENAI_API_KEY": session.api_key,
        "ANTHROPIC_BASE_URL": session.root_url,
        "ANTHROPIC_API_KEY": session.api_key,
        "ROLLMILL_MCP_URL": session.mcp_url,
        "ROLLMILL_MODEL": session.model,
        "ROLLMILL_SYSTEM": said("system"),
        "ROLLMILL_PROMPT": said("user"),
    }


@asynccontextmanager
async def _turn_to_start(session: Session) -> AsyncIterator[None]:
    """Few start at once, so that none spends its time limit waiting for a core, and memory is measured as it fills."""
    episode = session.episode
    slots = _starting.setdefault(episode.loop, asyncio.Semaphore(min(4, os.cpu_count() or 1)))
    episode.watch.pause()
    async with slots:
        if episode.setup.admission and (turn := episode.setup.admission.enter(episode.lease.trial_id)):
            await turn
        session.clock.look()  # while it still stands
        episode.watch.resume()
        yield


class _Limit:
    def __init__(self, session: Session, processes: Processes | SandboxedProcesses, seconds: float | None) -> None:
        self._clock, self._processes, self._seconds = session.clock, processes, seconds or math.inf
        replay = session.episode.replay
        if replay and replay.mode == "check" and not replay.stored.paced:
            self._seconds *= 2  # the same program, which only just made it, may be a little slower now
        self._starved_s = 0.0

    def has_time(self) -> bool:
        self._clock.look()
        if self._left_s() <= 0:  # only now, since it takes a search of all processes
            if (waited_s := self._processes.waited_for_a_core_s()) is None:
                return True
            self._starved_s = max(self._starved_s, waited_s)
        return self._left_s() > 0

    def _left_s(self) -> float:
        return self._seconds - self._clock.models_s - max(0.0, self._clock.own_s - self._starved_s)


async def _stop(processes: Processes | SandboxedProcesses, session: Session) -> str:
    await processes.stop()
    streams = {"stdout": processes.stdout, "stderr": processes.stderr}
    parts = (f"{name}{' (its end)' * one.cut}:\n{one.text}" for name, one in streams.items() if one.text.strip())
    return "\n".join(parts).replace(session.api_key, "[token]")


def _names_an_outage(stderr: str) -> bool:
    """An import that failed before the last traceback is not the cause, and may be in code that the model wrote."""
    near_end = max(0, len(stderr) - _SHOWN_CHARS)
    last = max((found.start() for found in _UNCHAINED_TRACEBACK.finditer(stderr)), default=near_end)
    return bool(_MISSING.search(stderr, last) or _OUTAGE.search(stderr, min(last, near_end)))


def _complaint(stderr: str, session: Session) -> str:
    return hide_in_error(stderr).replace(session.api_key, "[token]")[-_SHOWN_CHARS:].rstrip()


def _ending_in_sandbox(result: CommandResult, session: Session) -> str | None:
    """There a model's commands can use up a limit or kill the program, and that must be scored."""
    status, episode = result.returncode, session.episode
    if not status:
        return final_reply(result.stdout.replace(session.api_key, "[token]"), episode.record)
    how = f"was stopped at its sandbox's limit on {result.limit}" if result.limit else f"exited with status {status}"
    complaint = f"{_complaint(result.stderr, session)}\nThe program {how}.".lstrip()
    if session.heard_from.is_set():
        # A program that was killed did not say why, so its stderr is that of earlier commands.
        is_an_error = status not in _KILLED and _names_an_outage(_OF_A_LIMIT.sub("", result.stderr))
    else:
        lacks = result.limit or status in _NOT_STARTED or _NOT_MOUNTED.search(result.stderr)
        is_an_error = bool(lacks) or _names_an_outage(result.stderr)
    if is_an_error:
        hint = "In a sandbox it has only the files that its command and `agent.mounts` name"
        episode.abort(AgentFailed(f"The agent's program failed, not by its own doing. {hint}.\n{complaint}"))
    else:
        episode.agent_ended(End(AGENT_ERROR, NONE, complaint))
    return None


def _ending(processes: Processes, session: Session, program: str) -> str | None:
    outcome, episode = processes.outcome, session.episode
    complaint = _complaint(processes.stderr.text, session)
    if isinstance(outcome, str):
        episode.abort(AgentFailed(f"The agent's command, {program}, could not start: {outcome}"))
    elif outcome in _KILLED:
        episode.abort(AgentFailed(f"The agent's program was killed, perhaps for want of memory.\n{complaint}"))
    elif outcome in _NOT_STARTED or (outcome and _names_an_outage(processes.stderr.text)):
        episode.abort(
            AgentFailed(f"The agent's program failed with status {outcome}, not by its own doing.\n{complaint}")
        )
    elif outcome:
        episode.agent_ended(End(AGENT_ERROR, NONE, f"{complaint}\nThe program exited with status {outcome}.".lstrip()))
    elif processes.stdout.cut:
        episode.abort(AgentFailed(f"The program's stdout, which is its final reply, has over {KEPT_BYTES >> 20} MiB."))
    else:
        return final_reply(processes.stdout.text.replace(session.api_key, "[token]"), episode.record)
    return None
