"""What a record keeps of a sandbox. Commands print times and ids, so running them again does not give the same text.

A replay does run them, to rebuild the files. If that had the same effects, the agent is shown what it saw before. An
episode that has ended is graded on the very files that it left.
"""

from dataclasses import replace

from rollmill_envs.digest import digest
from rollmill_envs.protocol import Environment, Observation
from rollmill_envs.running.sandboxed import other_effects, sandbox_of
from rollmill_workers.trial.events import Action, Commands, End, Files
from rollmill_workers.trial.replay import Replay


async def note_commands(env: Environment, action: Action, result: Observation, replay: Replay | None) -> Observation:
    """After a tool call. Gives the result that the agent is to see."""
    sandbox = sandbox_of(env)
    assert sandbox
    statuses, sandbox.statuses = sandbox.statuses, []
    if not (statuses and action.tool):
        return result
    files = await sandbox.digest()
    effects = None if files is None else digest([sandbox.origin, files, statuses])
    text = result.text if isinstance(result.text, str) and not action.fault else None
    action.commands = Commands(text, other_effects(env, action.tool), effects)
    if replay and text is not None and (stored := replay.standing_for(action)) and stored.commands:
        action.commands.text = stored.commands.text
        return replace(result, text=stored.commands.text, error=stored.error)
    return result


async def note_files(env: Environment, end: End, replay: Replay | None) -> None:
    """Once the episode has ended: stop every process, and put the files on record."""
    sandbox = sandbox_of(env)
    assert sandbox
    await sandbox.end()
    stored = replay.final_files(sandbox.origin) if replay else None
    if stored and stored.data is not None:
        await sandbox.restore(stored.data)
        end.files = stored
    elif saved := await sandbox.save():
        end.files = Files(sandbox.origin, saved.digest, saved.data)
    else:
        end.files = Files(sandbox.origin, None, None)
