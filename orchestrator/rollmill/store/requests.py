"""Asking the process that is on a run to cancel a trial. It goes through the run directory, wherever that is."""

import asyncio
import re
import time
from collections.abc import Callable
from contextlib import suppress

from rollmill.store.folder import Folder
from rollmill_envs.errors import InputError

_PATIENCE_S = 30.0


def request_cancel(folder: Folder, prefix: str) -> list[str]:
    """The live trials whose ids start so. If there is exactly one, it has been cancelled."""
    if not re.fullmatch(r"[0-9a-f]{1,32}", prefix):
        raise InputError(f"{prefix!r} is not a trial id or the start of one: `rollmill status --live` lists some")
    folder.publish(f"requests/{prefix}.cancel", b"", durable=False)
    try:
        deadline = time.monotonic() + _PATIENCE_S
        while time.monotonic() < deadline:
            time.sleep(0.1)
            with suppress(FileNotFoundError):
                return folder.read(f"requests/{prefix}.answer").decode().split()
        raise InputError(f"the process on {folder.location} did not answer within {_PATIENCE_S:g} s")
    finally:
        for suffix in ("cancel", "answer"):
            folder.remove(f"requests/{prefix}.{suffix}")


async def answer_requests(folder: Folder, cancel: Callable[[str], list[str]]) -> None:
    with suppress(OSError):  # the journal reports storage that fails
        for name in await asyncio.to_thread(folder.names, "requests"):
            if match := re.fullmatch(r"requests/(\w+)\.cancel", name):
                found = " ".join(cancel(match[1])).encode()
                await asyncio.to_thread(folder.remove, name)
                await asyncio.to_thread(folder.publish, f"requests/{match[1]}.answer", found, durable=False)
