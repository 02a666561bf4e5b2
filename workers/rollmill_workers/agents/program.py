"""`agent.command`: a program as the agent. It reaches its trial through the gateway."""

import asyncio
import os
import re
import signal
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakKeyDictionary

from rollmill_envs.running.failures import OUTAGE_TYPES
from rollmill_workers.agents.processes import KEPT_BYTES, Processes
from rollmill_workers.gateway.session import Session
from rollmill_workers.models.apis.dialect import text_of
from rollmill_workers.trial.api import Trial
from rollmill_workers.trial.episode import AGENT_ERROR, AgentFailed
from rollmill_workers.trial.events import NONE, End, ModelCall

_INHERITED = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|TERM|TZ|TMPDIR|LANG|LANGUAGE|LC_\w+|VIRTUAL_ENV|CONDA_PREFIX|PYTHONPATH|PYTHONHOME"
    r"|LD_LIBRARY_PATH|NODE_PATH|JAVA_HOME|SSL_CERT_(FILE|DIR)"
)
"""A list of what is safe, since any other variable may hold a key."""
_QUIET = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "DO_NOT_TRACK": "1"}
"""Without the first, that framework uploads each conversation to OpenAI."""
_PLACEHOLDER = re.compile(r"(?<!\$)\{(\w+)\}")
_OUTAGES = "|".join(
    [*sorted(OUTAGE_TYPES), "ModuleNotFoundError", "ImportError", "APITimeoutError", r"Connection\w+Error"]
)
_OUTAGE = re.compile(
    rf"^[ |]*(?:\w+\.)*(?:{_OUTAGES})\b|Cannot find module|Cannot allocate memory|No space left|Too many open files",
    re.MULTILINE,
)
"""What a program that crashed says on stderr, where a function would have raised it."""
_NOT_STARTED = (126, 127)
"""A shell's, for a command that it cannot run or find."""
_SHOWN_CHARS = 4000
_LOOK_S = 0.1
_STARTING_S = 10.0

_starting: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakKeyDictionary()


async def agent(
    trial: Trial, command: list[str], env: dict[str, str], folder: str, timeout: float | None = None
) -> str | None:
    try:
        return await _run(trial, command, env, folder, timeout)
    except Exception as error:  # none of this code is the agent's
        raise AgentFailed(f"The agent's program could not be run: {error!r}") from error


async def _run(trial: Trial, command: list[str], env: dict[str, str], folder: str, timeout: float | None) -> str | None:
    session = trial.gateway
    assert isinstance(session, Session)
    offered = _offered(trial, session)
    values = offered | {"python": sys.executable, "dir": folder}

    def filled(text: str) -> str:
        return _PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), text)

    inherited = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
    variables = inherited | _QUIET | offered | {name: filled(value) for name, value in env.items()}
    async with _turn_to_start(session):
        processes = Processes(list(map(filled, command)), variables)
        session.stop_program = lambda: _stop(processes, session)
        clock = _Clock(session, timeout)
        while clock.has_time() and clock.used_s < _STARTING_S and not session.heard_from.is_set():
            if (await asyncio.wait([processes.ended], timeout=_LOOK_S / 5))[0]:
                break
    while not (await asyncio.wait([processes.ended], timeout=_LOOK_S if timeout else None))[0]:
        if not clock.has_time():
            session.episode.finish(End("timeout"))
            return None
    await processes.stop()
    return None if session.closed else _final_reply(processes, session, command[0])


def _offered(trial: Trial, session: Session) -> dict[str, str]:
    def said(role: str) -> str:
        return "\n\n".join(text_of(message["content"]) for message in trial.messages if message["role"] == role)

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
        episode.watch.resume()
        yield


class _Clock:
    """A program's time. It stands still while a call waits on rollmill's side, and while the worker does not run."""

    def __init__(self, session: Session, limit_s: float | None) -> None:
        self._session, self._limit_s = session, limit_s
        self._looked_at, self.used_s = time.monotonic(), 0.0

    def has_time(self) -> bool:
        now = time.monotonic()
        if not self._session.is_held_up:
            self.used_s += min(now - self._looked_at, 5 * _LOOK_S)
        self._looked_at = now
        return self._limit_s is None or self.used_s + self._session.replayed_s < self._limit_s


async def _stop(processes: Processes, session: Session) -> str:
    await processes.stop()
    streams = {"stdout": processes.stdout, "stderr": processes.stderr}
    parts = (f"{name}{' (its end)' * one.cut}:\n{one.text}" for name, one in streams.items() if one.text.strip())
    return "\n".join(parts).replace(session.api_key, "[token]")


def _final_reply(processes: Processes, session: Session, program: str) -> str | None:
    outcome, episode = processes.outcome, session.episode
    complaint = processes.stderr.text[-_SHOWN_CHARS:].replace(session.api_key, "[token]").rstrip()
    if isinstance(outcome, str):
        episode.abort(AgentFailed(f"The agent's command, {program}, could not start: {outcome}"))
    elif outcome in (None, -signal.SIGKILL, 128 + signal.SIGKILL):
        episode.abort(AgentFailed(f"The agent's program was killed, perhaps for want of memory.\n{complaint}"))
    elif outcome in _NOT_STARTED or (outcome and _OUTAGE.search(complaint)):
        episode.abort(
            AgentFailed(f"The agent's program failed with status {outcome}, not by its own doing.\n{complaint}")
        )
    elif outcome:
        episode.agent_ended(End(AGENT_ERROR, NONE, f"{complaint}\nThe program exited with status {outcome}.".lstrip()))
    elif processes.stdout.cut:
        episode.abort(AgentFailed(f"The program's stdout, which is its final reply, has over {KEPT_BYTES >> 20} MiB."))
    elif words := processes.stdout.text.replace(session.api_key, "[token]").strip():
        turns = (event.turn for event in reversed(episode.record.events) if type(event) is ModelCall and event.request)
        return next((turn.text for turn in turns if turn and turn.text.strip() == words), words)
    return None
