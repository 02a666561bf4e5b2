"""The simulated user of a task that has one."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from rollmill_envs.content import Parts, as_text, images_in, text_part
from rollmill_envs.errors import InfrastructureError, UnusableReply
from rollmill_envs.protocol import HelperModel, Message, Observation, acting, read_reply

STOP = "###STOP###"

_ROLE = f"""You play a person who is writing to an AI agent. This is your situation:

{{instruction}}

Write only your next message, briefly and in your own words. Give details when asked for them, not all at once. \
If your situation does not say something, you do not know it: invent nothing. Never do the agent's work. \
Once the agent has finished, or has made clear that it cannot help, reply with {STOP} and nothing else."""
_OWN_TOOLS = """

You have tools of your own, which the agent cannot use or see. Use one only when the agent asks you to, or your \
situation says so, and then tell the agent what happened."""
_GREETING = "Hello. How can I help?"
_ATTACHED = "\n\n(You attach these images to your first message.)"
_MOST_REPLIES_WITH_CALLS = 30
"""In a row. A user who never gets back to the agent is a helper's failure, and must not become the agent's."""


@dataclass(frozen=True, slots=True)
class UserTools:
    schemas: Sequence[Mapping[str, Any]]
    run: Callable[[str, dict[str, Any]], Awaitable[Observation]]


class SimulatedUser:
    """Holds the conversation from the user's side: the agent's words are its input. Neither sees the other's calls."""

    __slots__ = ("_messages", "_model", "_tools")

    def __init__(self, model: HelperModel | None, instruction: str, tools: UserTools | None = None) -> None:
        if model is None:
            raise InfrastructureError("The task has a simulated user. Set `user: {model: ...}` in the sweep.")
        self._model, self._tools = model, tools
        system = _ROLE.format(instruction=instruction) + _OWN_TOOLS * bool(tools)
        self._messages: list[Message] = [{"role": "system", "content": system}]

    async def open(self, prompt: str | Parts | None) -> str | Parts:
        if prompt is not None:
            images = images_in(prompt)  # no API takes one in the model's own message
            heard = [text_part(_GREETING + _ATTACHED), *images] if images else _GREETING
            self._messages += [{"role": "user", "content": heard}, {"role": "assistant", "content": as_text(prompt)}]
            return prompt
        return (await self._say(_GREETING, _asks_something)).replace(STOP, "").strip()

    async def respond(self, text: str) -> Observation:
        reply = await self._say(text or "(The agent says nothing.)")
        return Observation(reply, stop="user_stop" if STOP in reply else None)

    async def _say(self, heard: str, check: Callable[[str], str] = str) -> str:
        self._messages.append({"role": "user", "content": heard})
        if self._tools:
            words = await self._act(self._tools, check)
        else:
            words = await read_reply(self._model, tuple(self._messages), check)
        self._messages.append({"role": "assistant", "content": words})
        return words

    async def _act(self, tools: UserTools, check: Callable[[str], str]) -> str:
        """Make the user's calls until it speaks."""
        model, messages, replies = acting(self._model), self._messages, 0
        while True:
            usable = partial(_check_reply, check, may_call=replies < _MOST_REPLIES_WITH_CALLS)
            reply = await model.chat(tuple(messages), tools.schemas, usable)
            if not (calls := reply.get("tool_calls")):
                return str(reply["content"])
            messages += [reply, *[await model.call(call, tools.run) for call in calls]]
            replies += 1


def _check_reply(check: Callable[[str], str], reply: Message, *, may_call: bool) -> None:
    if not reply.get("tool_calls"):
        check(reply["content"])
    elif not may_call:
        problem = f"The simulated user still calls tools after {_MOST_REPLIES_WITH_CALLS} replies without a word."
        raise UnusableReply(problem, reply["content"] or "")


def _asks_something(reply: str) -> str:
    if not reply.replace(STOP, "").strip():
        raise UnusableReply("The simulated user left before asking for anything.", reply)
    return reply
