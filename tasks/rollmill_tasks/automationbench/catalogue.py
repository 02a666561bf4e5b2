"""The tasks and tool schemas of one copy of the benchmark, as plain data.

Making them takes seconds and heavy imports, so a child process does it once and the result is cached by content.
"""

import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
from platformdirs import user_cache_path

from rollmill_envs.digest import digest, tree_digest
from rollmill_envs.errors import InputError
from rollmill_envs.protocol import Message
from rollmill_tasks.automationbench.location import SUPPORTED

CAPPED_ZAPIER = "capped_zapier"
"""With a cap on its results, whatever the number, `search_tools` has another schema."""
_FORMAT = 1


class TaskRow(msgspec.Struct, frozen=True):
    domain: str
    prompt: list[Message]
    seed_state: str
    """JSON text, parsed afresh for each world: upstream's constructor alters its input."""
    assertions: str
    services: list[str]
    """The apps that `api_fetch` may reach."""
    granted_tools: list[str]


class Catalogue(msgspec.Struct, frozen=True):
    layout: str
    tasks: dict[str, TaskRow]
    toolsets: dict[str, dict[str, dict[str, Any]]]
    """OpenAI tool schemas by toolset and name, in upstream's order."""


@cache
def code_digests(package: Path) -> dict[str, str]:
    return {part: tree_digest(package / part, ".py", ".jsonc") for part in ("schema", "tools", "utils", "rubric")}


@cache
def load_catalogue(package: Path) -> Catalogue:
    content = [code_digests(package), tree_digest(package / "domains", ".py", ".json")]
    key = digest([_FORMAT, content, version("openai-agents"), version("pydantic")])
    path = user_cache_path("rollmill") / "automationbench" / f"{key}.msgpack"
    with suppress(OSError, ValueError, msgspec.DecodeError):
        return msgspec.msgpack.decode(path.read_bytes(), type=Catalogue)
    encoded = _extract(package)
    with suppress(OSError):  # Without a writable cache, each process extracts for itself.
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent) as scratch:
            staged = Path(scratch, path.name)
            staged.write_bytes(encoded)
            staged.replace(path)
    return msgspec.msgpack.decode(encoded, type=Catalogue)


def _extract(package: Path) -> bytes:
    command = [sys.executable, "-P", "-m", f"{__package__}.extract", str(package)]
    child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if child.returncode:
        cause = child.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"exit status {child.returncode}"
        raise InputError(
            f"{package} cannot be loaded: {cause}. Use a complete checkout of AutomationBench {' or '.join(SUPPORTED)}."
        )
    return child.stdout
