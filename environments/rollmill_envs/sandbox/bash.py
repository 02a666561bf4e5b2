"""The tool that gives a model its sandbox's shell."""

from typing import Any

from rollmill_envs.errors import ToolError
from rollmill_envs.sandbox.output import shortened

_SHOWN_CHARS = 16_000


async def bash(db: Any, command: str) -> str:
    """Run a command in a new bash shell, and get its output. Files and background processes stay between calls.

    Args:
        command: It starts in the working folder, and has no terminal and no input.
    """
    result = await db.sandbox.run(command)
    parts = [shortened(text, _SHOWN_CHARS).rstrip("\n") for text in (result.stdout, result.stderr)]
    if result.limit:
        raise ToolError("\n".join(filter(None, [*parts, f"[stopped at the limit on {result.limit}]"])))
    if result.returncode:
        parts.append(f"[exit status {result.returncode}]")
    return "\n".join(filter(None, parts)) or "[no output]"
