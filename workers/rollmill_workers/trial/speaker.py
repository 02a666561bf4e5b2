"""One role's voice in a trial: its calls go through the journal, and what they used is added up."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Protocol, TypeVar

from rollmill_envs.protocol import Message, Prompt
from rollmill_workers.models.chat import Chat
from rollmill_workers.models.turn import Caller, CallError, Remedy, Turn
from rollmill_workers.policy.tokens import TokenLog
from rollmill_workers.trial.journal import Journal, checksum
from rollmill_workers.trial.playback import next_turn

Number = TypeVar("Number", int, float)


class Voice(Protocol):
    """Whatever gives a role's turns: usually a `Model`."""

    def chat(self, prompt: Prompt) -> Chat: ...

    async def reply(self, chat: Chat, caller: Caller) -> Turn: ...


class Speaker:
    """A total is None once any of its parts is unknown."""

    __slots__ = (
        "cached",
        "caller",
        "cost",
        "failed",
        "input",
        "journal",
        "model",
        "output",
        "queued_s",
        "reasoning",
        "script",
    )

    def __init__(self, model: Voice, caller: Caller, journal: Journal) -> None:
        self.model, self.caller, self.journal = model, caller, journal
        self.input: int | None = 0
        self.cached: int | None = 0
        self.output: int | None = 0
        self.reasoning: int | None = 0
        self.cost: float | None = 0.0
        self.queued_s = 0.0
        self.failed: CallError | None = None
        self.script: Iterator[Turn] | None = None
        """Stored turns to give instead of calling the model."""

    async def ask(self, chat: Chat, seen: int) -> Turn:
        caller, journal = self.caller, self.journal
        if self.script:
            turn = next_turn(self.script)
        elif journal.replaying:
            turn = journal.replay(caller.role, seen)
        else:
            caller.under_way = journal.position > 0
            try:
                turn = await self.model.reply(chat, caller)
            except CallError as error:
                self.failed = error
                raise
            journal.record(caller.role, seen, turn)
        caller.calls += 1
        self.queued_s += turn.queued_s
        usage = turn.usage
        if turn.finish not in ("overflow", "refusal") or usage.input is not None:  # a rejected prompt used nothing
            self.input = _plus(self.input, usage.input)
            self.cached = _plus(self.cached, usage.cached)
            self.output = _plus(self.output, usage.output)
            self.reasoning = _plus(self.reasoning, usage.reasoning)
            self.cost = _plus(self.cost, turn.cost_usd)
        return turn


class Learner(Speaker):
    """An agent in training, whose tokens are kept."""

    __slots__ = ("tokens",)

    def __init__(self, model: Voice, caller: Caller, journal: Journal) -> None:
        super().__init__(model, caller, journal)
        self.tokens = TokenLog()

    async def ask(self, chat: Chat, seen: int) -> Turn:
        turn = await super().ask(chat, seen)
        self.tokens.add(turn)
        return turn


class Helper(Speaker):
    """The simulated user's or the judge's model, as environments see it."""

    __slots__ = ("texts",)

    def __init__(self, model: Voice, caller: Caller, journal: Journal) -> None:
        super().__init__(model, caller, journal)
        self.texts: list[str] = []

    async def complete(self, messages: Sequence[Message]) -> str:
        system = 0
        while system < len(messages) and messages[system]["role"] == "system":
            system += 1
        chat, seen = self.model.chat(_prompt(tuple(message["content"] for message in messages[:system]))), 0
        for message in messages[system:]:
            chat.add(message)
            seen = checksum(message, seen)
        turn = await self.ask(chat, seen)
        if turn.finish != "stop" and not turn.text:
            # The agent is not to blame for this, and a retry should ask again.
            self.journal.retract()
            self.failed = CallError(f"the {self.caller.role}'s model gave no text ({turn.finish})", Remedy.FAIL_ATTEMPT)
            raise self.failed
        self.texts.append(turn.text)
        return turn.text


@lru_cache(maxsize=4096)
def _prompt(system: tuple[str, ...]) -> Prompt:
    return Prompt(system)


def _plus(total: Number | None, part: Number | None) -> Number | None:
    return None if total is None or part is None else total + part
