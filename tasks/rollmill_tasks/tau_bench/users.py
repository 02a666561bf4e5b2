"""The simulated users: a chat of their own, with the roles swapped, that sees only the agent's replies."""

import re
from collections.abc import Sequence

from msgspec import Struct

from rollmill_envs.errors import UnusableReply
from rollmill_envs.protocol import HelperModel, Message

STOP = "###STOP###"

_SPEAKERS = {"system": "System", "user": "Customer", "assistant": "Agent"}
_VERIFY_TRIES = 3


class Prompts(Struct, frozen=True):
    greeting: str
    user_llm: str
    user_react: str
    user_verify: str
    user_reflect: str
    agent_react: str
    agent_act: str


def fill(template: str, **values: str) -> str:
    """Replace these `{names}` in one pass. Other braces, and any within the values, are literal."""
    return re.sub(r"\{(\w+)\}", lambda found: values.get(found[1], found[0]), template)


class PlainUser:
    __slots__ = ("_history", "_model", "_prompts")

    template = "user_llm"
    scripted_lines = ("Yes, please go ahead.", STOP)
    """Replies that this user can digest, to keep going and to end."""

    def __init__(self, model: HelperModel, prompts: Prompts, system: Message) -> None:
        self._model = model
        self._prompts = prompts
        self._history = [system]

    @classmethod
    def system_message(cls, prompts: Prompts, instruction: str) -> Message:
        text = fill(getattr(prompts, cls.template), instruction_display=f"\n\nInstruction: {instruction}\n")
        return {"role": "system", "content": text}

    async def opening(self) -> str:
        return await self.answer(self._prompts.greeting)

    async def answer(self, agent_text: str) -> str:
        self._history.append({"role": "user", "content": agent_text})
        return await self._next_line()

    async def _next_line(self) -> str:
        return self._remember(await self._model.complete(self._history))

    def _remember(self, line: str) -> str:
        self._history.append({"role": "assistant", "content": line})
        return line


class ReactUser(PlainUser):
    __slots__ = ()

    template = "user_react"
    scripted_lines = ("User Response: Yes, please go ahead.", STOP)

    async def _next_line(self) -> str:
        line = await super()._next_line()
        if STOP in line:
            return STOP
        # Upstream cuts at the thought first, so the agent reads it.
        return _after("Thought:" if "Thought:" in line else "User Response:", line)


class VerifyUser(PlainUser):
    __slots__ = ()

    scripted_lines = ("That is true, please go ahead.", f"That is true. {STOP}")

    async def _next_line(self) -> str:
        for _ in range(_VERIFY_TRIES):
            line = await self._model.complete(self._history)
            if await self._approved(line, self._history):
                return self._remember(line)
        return line  # Said, but missing from the user's own history, as upstream has it.

    async def _approved(self, line: str, conversation: Sequence[Message]) -> bool:
        return "true" in (await self._supervise(self._prompts.user_verify, line, conversation)).lower()

    async def _supervise(self, template: str, line: str, conversation: Sequence[Message]) -> str:
        transcript = "\n".join(f"{_SPEAKERS[message['role']]}: {message['content']}" for message in conversation)
        question = fill(template, transcript=transcript, response=line)
        return await self._model.complete([{"role": "user", "content": question}])


class ReflectionUser(VerifyUser):
    __slots__ = ()

    async def _next_line(self) -> str:
        # Both drafts stay in the user's history, whichever is said, as upstream has it.
        conversation = self._history.copy()
        draft = self._remember(await self._model.complete(conversation))
        if await self._approved(draft, conversation):
            return draft
        advice = _after("Response:", await self._supervise(self._prompts.user_reflect, draft, conversation))
        conversation = [*conversation, {"role": "user", "content": advice}]
        redraft = self._remember(await self._model.complete(conversation))
        return redraft if await self._approved(redraft, conversation) else draft


def _after(marker: str, text: str) -> str:
    parts = text.split(marker)
    if len(parts) != 2:
        raise UnusableReply(f"The simulated user's reply must hold {marker!r} once, but was {text!r}.", text)
    return parts[1].strip()


USERS: dict[str, type[PlainUser]] = {
    "llm": PlainUser,
    "react": ReactUser,
    "verify": VerifyUser,
    "reflection": ReflectionUser,
}
