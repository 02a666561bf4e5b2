"""A task's `sandbox`, as an attachment."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from rollmill_envs.digest import digest
from rollmill_envs.protocol import Environment, TrialContext
from rollmill_envs.running.environment import WorkspaceEnvironment
from rollmill_envs.sandbox.bash import bash
from rollmill_envs.sandbox.settings import Sandbox
from rollmill_envs.sandbox.trial import TrialSandbox, check_start
from rollmill_envs.state.snapshot import Snapshot
from rollmill_envs.task import Task


@asynccontextmanager
async def attach_sandbox(settings: Sandbox, task: Task, trial: TrialContext) -> AsyncIterator[TrialSandbox]:
    await check_start(settings)
    sandbox = TrialSandbox(settings)
    try:
        yield sandbox
    finally:
        await sandbox.close()


def sandbox_of(env: Environment) -> TrialSandbox | None:
    return env.db.attached.get("sandbox") if type(env) is WorkspaceEnvironment else None


def other_effects(env: Environment, tool: str) -> str | None:
    """A digest of what this tool may have changed outside the sandbox: empty for nothing, None if unknown."""
    assert type(env) is WorkspaceEnvironment
    if env._shared.toolbox.tools[tool].run is bash:
        return ""
    changes = list(map(repr, Snapshot.changes(env.db)))
    return None if env.db.is_on_disk else digest(changes) if changes else ""
