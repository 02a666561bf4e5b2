"""The simulated user of a task that has one."""

from collections.abc import Callable

from rollmill_envs.errors import InfrastructureError, UnusableReply
from rollmill_envs.protocol import HelperModel, Message, Observation, read_reply

STOP = "###STOP###"

_ROLE = f"""You play a person who is writing to an AI agent. This is your situation:

{{instruction}}

Write only your next message, briefly and in your own words. Give details when asked for them, not all at once. \
If your situation does not say something, you do not know it: invent nothing. Never do the agent's work. \
Once the agent has finished, or has made clear that it cannot help, reply with {STOP} and nothing else."""
_GREETING = "Hello. How can I help?"


class SimulatedUser:
    """Holds the conversation from the user's side: the agent's words are its input, and tool calls are hidden."""

    __slots__ = ("_messages", "_model")

    def __init__(self, model: HelperModel | None, instruction: str) -> None:
        if model is None:
            raise InfrastructureError("The task has a simulated user. Set `user: {model: ...}` in the sweep.")
        self._model = model
        self._messages: list[Message] = [{"role": "system", "content": _ROLE.format(instruction=instruction)}]

    async def open(self, prompt: str | None) -> str:
        if prompt is not None:
            self._messages += [{"role": "user", "content": _GREETING}, {"role": "assistant", "content": prompt}]
            return prompt
        return (await self._say(_GREETING, _asks_something)).replace(STOP, "").strip()

    async def respond(self, text: str) -> Observation:
        reply = await self._say(text or "(The agent says nothing.)")
        return Observation(reply, stop="user_stop" if STOP in reply else None)

    async def _say(self, heard: str, check: Callable[[str], str] = str) -> str:
        self._messages.append({"role": "user", "content": heard})
        reply = await read_reply(self._model, tuple(self._messages), check)
        self._messages.append({"role": "assistant", "content": reply})
        return reply


def _asks_something(reply: str) -> str:
    if not reply.replace(STOP, "").strip():
        raise UnusableReply("The simulated user left before asking for anything.", reply)
    return reply
