"""A trial's model calls, for every role: answered from a stored record if possible, and put on record."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from struct import Struct
from typing import Any

import msgspec
from xxhash import xxh3_64_intdigest

from rollmill_envs.content import as_content, as_text, with_names
from rollmill_envs.errors import UnusableReply
from rollmill_envs.grade import JudgeReply
from rollmill_envs.protocol import ActingModel, Message, Observation, T, bad_arguments
from rollmill_workers.models.apis.dialect import text_of
from rollmill_workers.models.chat import Chat
from rollmill_workers.models.turn import ON_THE_WIRE, Caller, CallError, Remedy, Turn, assistant_message
from rollmill_workers.models.wire.codec import parse_arguments
from rollmill_workers.trial.episode import Episode
from rollmill_workers.trial.events import AGENT, JUDGE, ModelCall, digest_of
from rollmill_workers.trial.prompts import NO_TOOLS, Toolset, shared_prompt, toolset_of
from rollmill_workers.trial.setup import Sampler
from rollmill_workers.trial.watch import FOR_MEMORY

_numbers = Struct("<3Q").pack
_FIRST_BRANCH_NUMBER = 10_000
_HELPER_TRIES = 3
_FLAWS = {
    "stop": "is empty",
    "length": "was cut off at its limit (raise the role's max_tokens)",
    "refusal": "was refused or filtered",
    "overflow": "does not fit the context window",
}


def split_system(messages: Sequence[Message]) -> tuple[tuple[str, ...], Sequence[Message]]:
    count = 0
    while count < len(messages) and messages[count]["role"] == "system":
        count += 1
    return tuple([text_of(message["content"]) for message in messages[:count]]), messages[count:]


class Role:
    """One role's calls in one trial."""

    __slots__ = ("_caller", "_episode", "_name", "_owner")

    def __init__(self, episode: Episode, name: str) -> None:
        setup, lease = episode.setup, episode.lease
        self._episode, self._name = episode, name
        seed = lease.seed ^ setup.fork.salt if setup.fork else lease.seed
        self._caller = Caller(setup.suite_name, lease.task_id, setup.arm, lease.repeat, name, seed)
        self._owner = asyncio.current_task(episode.loop)
        """The task whose calls come in a fixed order."""

    def _identify(self, sampler: Sampler, prompt: int, messages: int) -> tuple[int, Caller]:
        """A request's key, and its caller, whose number gives it a seed of its own."""
        request = xxh3_64_intdigest(_numbers(sampler.digest, prompt, messages))
        before = self._episode.record.count_request(request)
        key = xxh3_64_intdigest(_numbers(request, before, 0)) if before else request
        if asyncio.current_task(self._episode.loop) is self._owner:
            self._caller.calls += 1
            return key, msgspec.structs.replace(self._caller, calls=self._caller.calls - 1)
        # Concurrent calls start in no fixed order, so counting them would not give the same seeds again.
        return key, msgspec.structs.replace(self._caller, calls=_FIRST_BRANCH_NUMBER + (key >> 16))

    async def _call(self, sampler: Sampler, chat: Chat, caller: Caller) -> Turn:
        episode, watch = self._episode, self._episode.watch
        caller.under_way, caller.turns = episode.record.saved > 0, episode.turns
        watch.caller = caller
        watch.pause()
        try:
            # An agent may also grow by calls alone. After an action, that was the step.
            if self._follows_own_call() and (room := episode.setup.step(episode.lease)):
                await self._wait_for_memory(room, caller)
            turn = await sampler.model.reply(chat, caller)
        except CallError as error:
            self._fail(error)
            raise
        except (asyncio.CancelledError, GeneratorExit):
            raise
        except BaseException as error:  # a tokenizer's panic too: never the agent's or the suite's to catch
            episode.abort(error)
            raise
        finally:
            watch.caller = None
            watch.resume()
        self._caller.replica, self._caller.first_prompt = caller.replica, caller.first_prompt
        return turn

    def _follows_own_call(self) -> bool:
        events = self._episode.record.events
        return self._name == AGENT and type(events[-1]) is ModelCall and events[-1].request is not None

    async def _wait_for_memory(self, room: asyncio.Future[None], caller: Caller) -> None:
        watch, caller.waiting = self._episode.watch, FOR_MEMORY
        before_s = watch.held_s
        try:
            await watch.hold(room)
        finally:
            caller.delayed_s += watch.held_s - before_s
        caller.waiting = ON_THE_WIRE

    def _fail(self, error: CallError) -> None:
        episode = self._episode
        episode.failed_call = episode.failed_call or (self._name.partition(".")[0], error)
        episode.abort(error)


class Helper(Role, ActingModel):
    """The simulated user's or the judge's model, as environments see it."""

    __slots__ = ("replies", "used")

    def __init__(self, episode: Episode, name: str) -> None:
        super().__init__(episode, name)
        self.used: list[ModelCall] = []
        self.replies: list[JudgeReply] = []

    async def complete(self, messages: Sequence[Message]) -> str:
        return await self.read(messages, str)

    async def read(self, messages: Sequence[Message], reader: Callable[[str], T], question: str = "") -> T:
        def read(turn: Turn) -> T:
            value = reader(turn.text)
            if self._name == JUDGE:
                self.replies.append(JudgeReply(turn.text, question))
            return value

        return await self._ask(messages, NO_TOOLS, read)

    async def chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] = (),
        check: Callable[[Message], object] | None = None,
    ) -> Message:
        def read(turn: Turn) -> Message:
            reply = assistant_message(turn)
            if check:
                check(reply)
            return reply

        return await self._ask(messages, toolset_of(tools), read)

    async def call(self, call: Message, run: Callable[[str, dict[str, Any]], Awaitable[Observation]]) -> Message:
        name, text = call["function"]["name"], call["function"]["arguments"]
        arguments = parse_arguments(text)
        result = bad_arguments(name) if arguments is None else await run(name, arguments)
        content = self._episode.setup.keep(as_content(result.text or ""))
        self._episode.record.note_user_call(name, text, as_text(content), result)
        return {"role": "tool", "tool_call_id": call["id"], "content": content}

    async def _ask(self, messages: Sequence[Message], tools: Toolset, reader: Callable[[Turn], T]) -> T:
        """A reply of no use stays on record, marked. A replay passes over it, so each attempt has all its tries."""
        tries = 0
        while True:
            call, new = await self._next_call(messages, tools)
            if call.unusable or not call.turn:
                continue
            tries += new
            flaw = self._flaw(call.turn, tools) if new else None
            call.unusable = bool(flaw)
            try:
                if not flaw:
                    return reader(call.turn)
            except UnusableReply:
                call.unusable = True
                if tries == _HELPER_TRIES:
                    raise
            finally:
                if new:
                    self._episode.record.save()
            if tries == _HELPER_TRIES:
                problem = f"the {self._name}'s model gave no usable reply in {tries} tries: the last {flaw}"
                self._fail(CallError(problem, Remedy.FAIL_ATTEMPT))
                self._episode.raise_if_failed()

    async def _next_call(self, messages: Sequence[Message], tools: Toolset) -> tuple[ModelCall, bool]:
        """One more reply to these messages, and whether it is new rather than stored."""
        episode, record = self._episode, self._episode.record
        sampler = episode.setup.samplers[self._name]
        system, messages = split_system(with_names(messages))
        prompt = shared_prompt(system, tools)
        key, caller = self._identify(sampler, prompt.digest, digest_of(messages))
        stored = call = await episode.replay.reply(self._name, key, messages) if episode.replay else None
        if call is None:
            chat = sampler.model.chat(prompt)
            acted = {digest_of(assistant_message(c.turn)): c.turn for c in self.used if c.turn and c.turn.native}
            for message in messages:
                if acted and (own := acted.get(digest_of(message))):
                    chat.add_turn(own)  # providers want back the reasoning that came with calls
                else:
                    chat.add(message)
            turn = await self._call(sampler, chat, caller)
            turn.tokens = turn.written = None
            turn.native = turn.native if turn.calls else None
            episode.add(call := ModelCall(self._name, key, turn, None, record.concurrent, record.restarts))
        elif self._name != JUDGE or not any(event is call for event in reversed(record.events)):
            episode.add(call)
        self.used.append(call)
        return call, stored is None

    def _flaw(self, turn: Turn, tools: Toolset) -> str | None:
        whole, spoke = turn.finish == "stop", bool(turn.text.strip() or (turn.calls and tools.schemas))
        lenient = self._episode.setup.suite.info.rules.use_partial_helper_replies
        return None if ((whole or spoke) if lenient else (whole and spoke)) else _FLAWS[turn.finish]

    def disown(self, text: str) -> None:
        """Mark a reply that the suite could not read, so that the next attempt asks again."""
        record = self._episode.record
        for position, event in reversed(list(enumerate(record.events))):
            if type(event) is not ModelCall:
                return  # earlier replies have been acted on, and can no more be taken back than calls that were made
            if event.role == self._name and event.turn and event.turn.text == text and not event.turn.calls:
                event.unusable = True
                record.save(position)
