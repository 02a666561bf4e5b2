"""An endpoint's `api_key_command`. It runs on the driver alone, so that nodes need no credentials of their own."""

import asyncio
import shlex
import subprocess
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from rollmill_envs.errors import InputError
from rollmill_envs.references import expand
from rollmill_envs.secret_filter import add_secret, hide_in_error

TIMEOUT_S = 60.0
RETRY_PAUSES_S = (1.0, 5.0)
"""During a run. An identity service that fails for a moment should not stop it."""
_SHOWN_CHARS = 500


@dataclass(frozen=True)
class KeyCommand:
    words: tuple[str, ...]
    directory: str

    def run(self) -> str:
        """The key that it prints. Messages never quote its output."""
        name = f"api_key_command ({shlex.quote(self.words[0])})"
        try:
            done = subprocess.run(
                expand(self.words), cwd=self.directory, stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT_S
            )
        except subprocess.TimeoutExpired:
            raise InputError(f"{name} did not end within {TIMEOUT_S:g} s") from None
        except (OSError, ValueError) as error:
            raise InputError(f"{name} cannot be started: {error}") from None
        key = done.stdout.decode(errors="replace").strip()
        usable = key.isascii() and key.isprintable() and key.split() == [key]
        if usable:
            add_secret(f"key of {self}", key)
        if done.returncode:
            said = " ".join(hide_in_error(done.stderr.decode(errors="replace")).split())[-_SHOWN_CHARS:]
            raise InputError(f"{name} ended with exit code {done.returncode}: {said or 'no explanation'}")
        if not usable:
            raise InputError(f"{name} should print the key alone, and printed {'more than that' if key else 'nothing'}")
        return key


def _run_patiently(command: KeyCommand, _refused: str) -> str:
    for pause_s in RETRY_PAUSES_S:
        try:
            return command.run()
        except InputError:
            time.sleep(pause_s)
    return command.run()


class Keys:
    """The latest key of each command. However many calls find one refused, it is replaced once."""

    def __init__(self) -> None:
        self.latest: dict[KeyCommand, str] = {}
        self.fetch: Callable[[KeyCommand, str], str] = _run_patiently
        """It gets the key that was refused, and may block. A Ray worker asks the driver instead."""
        self._lock = threading.Lock()
        self._renewals: dict[KeyCommand, Future[str]] = {}

    async def other_than(self, command: KeyCommand, refused: str) -> str:
        """Raises InputError if the command fails. It may also give the refused key again."""
        with self._lock:
            if (key := self.latest.get(command, refused)) != refused:
                return key
            renewal = self._renewals.get(command)
            if renewal is None or renewal.done():
                renewal = self._renewals[command] = Future()
                renewal.set_running_or_notify_cancel()  # so that no caller's cancellation reaches the others
                threading.Thread(target=self._renew, args=(command, refused, renewal), daemon=True).start()
        return await asyncio.wrap_future(renewal)

    def _renew(self, command: KeyCommand, refused: str, renewal: Future[str]) -> None:
        try:
            key = self.fetch(command, refused)
        except Exception as error:
            renewal.set_exception(error)
        else:
            add_secret(f"key of {command}", key)
            self.latest[command] = key
            renewal.set_result(key)


keys = Keys()
"""This process's."""


class Relay:
    """A Ray worker's requests for keys, which the driver polls for."""

    _answer: Future[str]
    """To the request that the driver has now."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._requests: asyncio.Queue[tuple[KeyCommand, str, Future[str]]] = asyncio.Queue()

    def fetch(self, command: KeyCommand, refused: str) -> str:
        answer: Future[str] = Future()
        self._loop.call_soon_threadsafe(self._requests.put_nowait, (command, refused, answer))
        return answer.result()

    async def exchange(self, answer: str | InputError | None) -> tuple[KeyCommand, str]:
        """Take the answer to the last request, and wait for the next."""
        if answer is not None:
            self._answer.set_result(answer) if isinstance(answer, str) else self._answer.set_exception(answer)
        command, refused, self._answer = await self._requests.get()
        return command, refused
