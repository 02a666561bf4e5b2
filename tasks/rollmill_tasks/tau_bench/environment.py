"""One trial: a database, a simulated user and what has been said."""

from collections.abc import Sequence
from typing import Any

from rollmill_envs.grade import Grade
from rollmill_envs.protocol import Ending, Environment, Message, Observation, Prompt
from rollmill_tasks.tau_bench.domain import Database
from rollmill_tasks.tau_bench.task import Task
from rollmill_tasks.tau_bench.users import STOP, PlainUser

RESPOND, RESPOND_FIELD = "respond", "content"
MAX_NESTING = 100


class TauEnvironment(Environment):
    """Without a user there is no opening message, and the first reply ends the episode."""

    __slots__ = ("_outputs_said", "_task", "_user", "database")

    def __init__(self, task: Task, user: PlainUser | None) -> None:
        self._task = task
        self._user = user
        self._outputs_said: set[str] = set()
        self.database = Database(task.domain)

    async def reset(self) -> tuple[Prompt, Sequence[Message]]:
        opening = [{"role": "user", "content": await self._user.opening()}] if self._user else []
        return self._task.domain.prompt, opening

    async def call(self, name: str, arguments: dict[str, Any]) -> Observation:
        if name == RESPOND:
            text = arguments.get(RESPOND_FIELD)
            return await self.respond(text) if isinstance(text, str) else _broken(f"{RESPOND} needs a text.")
        if _nests_deeper(arguments, MAX_NESTING):
            return _broken(f"the arguments nest more than {MAX_NESTING} levels deep.")
        return self.database.run(name, arguments)

    async def respond(self, text: str) -> Observation:
        self._outputs_said.update(self._task.outputs_in(text))
        if self._user is None:
            return await super().respond(text)
        answer = await self._user.answer(text)
        return Observation(answer, stop="user_stop" if STOP in answer else None)

    async def grade(self, ending: Ending) -> Grade:
        return self._task.grade(self.database, self._outputs_said, ending.stop_reason)


def _broken(cause: str) -> Observation:
    return Observation(f"Error: {cause}", error=True, stop="bad_arguments")


def _nests_deeper(value: Any, levels: int) -> bool:
    if isinstance(value, dict):
        value = value.values()
    elif not isinstance(value, list):
        return False
    return levels == 0 or any(_nests_deeper(item, levels - 1) for item in value if not isinstance(item, str))
