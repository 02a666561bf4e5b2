"""Any MCP server as an environment."""

import os
import shlex
from pathlib import Path
from urllib.parse import urlsplit

from pydantic import PositiveFloat, PositiveInt

from rollmill_envs.errors import InputError
from rollmill_envs.protocol import BaseSuite
from rollmill_envs.secret_filter import add_variables


def suite(
    task_file: Path,
    command: str | list[str] | None = None,
    url: str | None = None,
    env: dict[str, str] | None = None,
    pass_env: list[str] | None = None,
    token_env: str | None = None,
    system: str = "",
    tools: list[str] | None = None,
    state_tool: str | None = None,
    graders: Path | None = None,
    max_sessions: PositiveInt = 8,
    timeout: PositiveFloat = 120,
    replayable: bool = False,
) -> BaseSuite:
    """The options are described in docs/mcp.md."""
    # The SDK takes most of a second to import, which a look at the options should not pay.
    from rollmill_tasks.mcp_suite.environment import McpSuite
    from rollmill_tasks.mcp_suite.session import Server
    from rollmill_tasks.mcp_suite.task_file import read_tasks

    if bool(command) == bool(url):
        raise InputError("The mcp suite needs either `command` (a stdio server) or `url` (a streamable HTTP one).")
    if url and (urlsplit(url).scheme not in ("http", "https") or "@" in urlsplit(url).netloc):
        raise InputError("The mcp suite's url must start with http:// or https://. A token goes in `token_env`.")
    for name in [*(pass_env or ()), *([token_env] if token_env else ())]:
        if name not in os.environ:
            raise InputError("The mcp suite's pass_env or token_env names a variable that is not set. Export it.")
        add_variables([name])
    try:
        words = shlex.split(command) if isinstance(command, str) else command or []
    except ValueError as error:
        raise InputError(f"The mcp suite's command cannot be split: {error}. Write it as a list.") from None
    server = Server(words, url, task_file.parent, env or {}, pass_env or [], token_env, max_sessions, timeout)
    files = [task_file, *([graders] if graders else ())]
    return McpSuite(server, read_tasks(task_file, graders), files, system, tools, state_tool, replayable)
