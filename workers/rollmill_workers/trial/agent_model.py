"""`trial.model`: a model that takes any messages, and encodes and records only those that are new."""

import asyncio
import sys
import time
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_64, xxh3_64_intdigest

from rollmill_envs.content import Parts, images_in, with_names
from rollmill_envs.protocol import Environment, Message
from rollmill_workers.models.chat import Chat
from rollmill_workers.models.turn import CallError, Finish, Remedy, Usage, assistant_message
from rollmill_workers.models.wire.codec import encode
from rollmill_workers.policy.tokens import TokenLog
from rollmill_workers.trial.calls import Role, split_system
from rollmill_workers.trial.crashes import GAVE_UP, AgentFailed, ContextOverflow
from rollmill_workers.trial.episode import Episode
from rollmill_workers.trial.events import AGENT, NONE, Action, End, ModelCall, Request, digest_of, request_at
from rollmill_workers.trial.prompts import NO_TOOLS, SharedPrompt, shared_prompt, toolset_of
from rollmill_workers.trial.setup import Sampler
from rollmill_workers.trial.stalls import MATERIAL, STALLED
from rollmill_workers.trial.symptoms import looks_truncated
from rollmill_workers.trial.transcript import Transcript
from rollmill_workers.trial.watch import LONG_HELD_S

_KEPT_CONVERSATIONS = 4
_pack = msgspec.msgpack.Encoder().encode
_LEAST_DELAY_S = 0.02
DELAYED = "the agent gave up on a call that was being retried, or had waited for quota, budget or memory"
_NO_MESSAGES = 'chat takes a list of one or more messages, such as [{"role": "user", "content": "Hi."}].'
_NO_IMAGES = "A feed's policy cannot be shown an image: its trainer gets token ids, which do not hold the picture."


class Reply(dict[str, Any]):
    """An assistant message in OpenAI chat form."""

    __slots__ = ("_usage", "finish")
    _usage: Usage
    finish: Finish
    """`stop`, `length` or `refusal`."""

    @property
    def usage(self) -> Usage:
        """Token counts: `input`, `output`, `cached` and `reasoning`. None where the server gave none."""
        return replace(self._usage)  # the record's own is not for editing


class ReplyCall(dict[str, Any]):
    """One of a reply's `tool_calls`. It knows its reply, since a server may give the same id in several."""

    __slots__ = ("position",)
    position: int


class _Conversation:
    """The messages of an earlier request, encoded for the model. A request that begins with them adds to them."""

    __slots__ = ("call", "chain", "chat", "count", "digest", "prompt", "reply", "sampler", "size")

    def __init__(self, sampler: Sampler, prompt: SharedPrompt) -> None:
        self.sampler, self.prompt = sampler, prompt
        self.chat: Chat = sampler.model.chat(prompt)
        self.call = NONE
        self.reply = 0
        """The digest of that call's reply."""
        self.count = self.size = self.digest = 0
        """Of the messages: their number, and the length and digest of their bytes."""
        self.chain = 0
        """A digest of their digests."""


class AgentModel(Role):
    __slots__ = ("_conversations", "_reviser", "_tokens")

    def __init__(self, episode: Episode, name: str) -> None:
        super().__init__(episode, name)
        self._owner = episode.agent_task
        self._conversations: list[_Conversation] = []
        self._tokens: TokenLog | None = None
        revises = name == AGENT and type(episode.env).revise is not Environment.revise
        self._reviser = _Reviser(episode) if revises else None

    async def chat(
        self, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]] | None = None, **sampling: Any
    ) -> Reply:
        """The model's reply to messages in OpenAI chat form. The call is streamed, limited, retried and recorded.

        Args:
            tools: Schemas in OpenAI form, such as `trial.tools`.
            sampling: temperature, top_p, max_tokens, reasoning_effort, parallel_tool_calls or extra_body.
                What the arm sets wins.

        Raises:
            ContextOverflow: The messages do not fit.
        """
        episode, counted = self._episode, self._name == AGENT
        if counted and episode.steps >= episode.setup.settings.max_steps:
            episode.finish(End("max_steps"))
        if not episode.begin_operation():
            await episode.stopped()
        try:
            if not isinstance(messages, list | tuple) or not messages:
                raise TypeError(_NO_MESSAGES)
            conversation, request = self._prepare(messages, tools, sampling)
            key, caller = self._identify(conversation.sampler, conversation.prompt.digest, conversation.chain)
            episode.steps += counted
            started = time.monotonic()
            try:
                stored = episode.replay and await self._stored(key, messages)
                turn = stored.turn if stored else await self._call(conversation.sampler, conversation.chat, caller)
            except asyncio.CancelledError as error:
                error.add_note(GAVE_UP)
                delayed = caller.delayed_s > max(_LEAST_DELAY_S, MATERIAL * (time.monotonic() - started))
                if (delayed or episode.watch.held_s > LONG_HELD_S) and not (episode.end or episode.error):
                    self._count_restart(key)
                    self._fail(CallError(DELAYED, Remedy.FAIL_ATTEMPT))
                is_live = not (episode.end or episode.error or (episode.replay and not episode.replay.live))
                if is_live and episode.setup.stalls.held_up(started):
                    self._count_restart(key)
                    episode.abort(AgentFailed(STALLED))
                self._abandon(key, request, started)
                raise
            if episode.end:
                self._abandon(key, request, started)
        finally:
            episode.end_operation()
        if episode.end or episode.error:
            await episode.stopped()
        assert turn
        return self._reply(conversation, ModelCall(self._name, key, turn, request), stored or None)

    @property
    def latest(self) -> int:
        """The position in the record of the latest reply."""
        return self._conversations[-1].call

    async def _stored(self, key: int, messages: Sequence[Message]) -> ModelCall | None:
        episode = self._episode
        assert episode.replay
        system, messages = split_system(with_names(messages))
        messages = self._reviser.apply(messages) if self._reviser else messages
        episode.watch.pause()  # this stands for the wait for a model, and has a limit of its own
        try:
            return await episode.replay.reply(self._name, key, messages, system)
        finally:
            episode.watch.resume()

    def _count_restart(self, key: int) -> None:
        """The next attempt asks again, which favours quick replies, so the report must give its bound."""
        record = self._episode.record
        record.events.append(ModelCall(self._name, key, None, None, restarts=record.restarts + 1, unusable=True))
        record.save()

    def _abandon(self, key: int, request: Request, started: float) -> None:
        """Put on record that no reply came in time. Asking again would be a second draw for slow replies alone."""
        episode = self._episode
        if episode.error:
            return
        call = ModelCall(self._name, key, None, request, waited_s=time.monotonic() - started)
        self._complete(call)
        if not (episode.replay and episode.replay.abandon(call, at_end=episode.end is not None)):
            episode.add(call)
            episode.record.save()

    def _prepare(
        self, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]] | None, sampling: Mapping[str, Any]
    ) -> tuple[_Conversation, Request]:
        episode, record = self._episode, self._episode.record
        sampler = episode.setup.samplers[self._name]
        if sampling and sampler.vary:
            sampler = sampler.vary(sampling)
        # Only a replay and a reviser read the earlier messages of an agent that never edits them.
        taken = messages if episode.setup.only_appends and not (self._reviser or episode.replay) else None
        added: list[int] = []
        if taken and self._conversations:
            conversation, similar, new = self._conversations.pop(), [], with_names(messages)
            since = record.events[conversation.call :]
            added = [conversation.reply, *[event.result for event in since if type(event) is Action]]
        else:
            toolset = episode.tools if tools and tuple(tools) == episode.tools.schemas else None
            system, messages = split_system(with_names(messages))
            prompt = shared_prompt(system, toolset or (toolset_of(tools) if tools else NO_TOOLS))
            if self._reviser:
                messages = self._reviser.apply(messages)
            similar = [known for known in self._conversations if known.prompt is prompt and known.sampler is sampler]
            conversation = self._extended_by(messages, similar, sampler, prompt)
            new = messages[conversation.count :]

        if len(added) != len(new):  # a call that was not run has a result but no action
            added = list(map(digest_of, new))
        written = {}
        for message, digest in zip(new, added, strict=True):
            conversation.chain = xxh3_64_intdigest(digest.to_bytes(8), conversation.chain)
            position = record.known.get(digest)
            source = record.events[position] if position is not None and position != NONE else None
            if type(source) is ModelCall and source.role == self._name and source.turn:
                conversation.chat.add_turn(source.turn)  # with the reasoning that the provider wants back
            else:
                if type(content := message.get("content")) is list:
                    self._show(content)
                conversation.chat.add(message)
                # Python takes up to 4 bytes for each character of such a text, and keeps its UTF-8 as well.
                is_wide = taken and type(content) is str and not content.isascii()
                if is_wide and (encoded := conversation.chat.let_go_of(content)):
                    record.keep_encoded(content, encoded)
            if position is None:
                written[digest] = encode(message)
        request = Request(conversation.call, conversation.count, tuple(added), tuple(written.values()))
        if request.base == NONE and similar:
            request.base = similar[-1].call
            earlier = request_at(record.events, request.base)[1]
            request.shared = next(
                (at for at, pair in enumerate(zip(earlier, added, strict=False)) if pair[0] != pair[1]),
                min(len(earlier), len(added)),
            )
            request.added = request.added[request.shared :]
        elif request.base == NONE and conversation.prompt.system != episode.system:
            request.system = conversation.prompt.system
        conversation.count += len(new)
        if isinstance(taken, list):
            taken.clear()
        return conversation, request

    def _extended_by(
        self, messages: Sequence[Message], similar: list[_Conversation], sampler: Sampler, prompt: SharedPrompt
    ) -> _Conversation:
        """The latest that the messages begin with, or a new one. Packing them all notices an edit in place."""
        packed, hasher = _packed(messages), xxh3_64()
        for conversation in reversed(similar):
            if conversation.count <= len(messages):
                hasher.update(packed[: conversation.size])
                if conversation.digest == hasher.intdigest():
                    self._conversations.remove(conversation)  # until its call ends, since a retry sends it again
                    break
                hasher.reset()
        else:
            conversation = _Conversation(sampler, prompt)
        hasher.update(packed[conversation.size :])
        conversation.size, conversation.digest = len(packed), hasher.intdigest()
        return conversation

    def _show(self, content: Parts) -> None:
        episode = self._episode
        if episode.setup.keeps_tokens and self._name == AGENT and images_in(content):
            episode.abort(error := AgentFailed(_NO_IMAGES))
            raise error
        episode.setup.keep(content)

    def _reply(self, conversation: _Conversation, call: ModelCall, stored: ModelCall | None) -> Reply:
        episode, turn = self._episode, call.turn
        assert turn
        if episode.setup.suite.info.rules.first_call_only:
            del turn.calls[1:]
        if stored:
            call.tokens = stored.tokens
        if episode.setup.keeps_tokens and self._name == AGENT:
            self._tokens = log = self._tokens or TokenLog()
            if stored:
                log.replay(stored.tokens)
            else:
                call.tokens = log.add(turn)
            conversation.chat.sampled(turn, log.latest)
        if not stored:
            turn.truncated = looks_truncated(conversation.chat, turn, episode.turn_at(conversation.call))
        turn.tokens, turn.model = None, turn.model and sys.intern(turn.model)
        for made in turn.calls:
            made.name = sys.intern(made.name)
        conversation.call = len(episode.record.events)
        self._conversations = [*self._conversations[1 - _KEPT_CONVERSATIONS :], conversation]
        self._complete(call)
        episode.add(call)
        if not stored:
            episode.record.save()
        if turn.finish == "overflow":
            raise ContextOverflow("The messages do not fit the model's context window.")
        reply = Reply(assistant_message(turn))
        reply.finish, reply._usage = turn.finish, turn.usage
        for at, plain in enumerate(reply.get("tool_calls", ())):
            reply["tool_calls"][at] = own = ReplyCall(plain)
            own.position = conversation.call
        conversation.reply = digest_of(reply)
        episode.record.known[conversation.reply] = conversation.call
        return reply

    def _complete(self, call: ModelCall) -> None:
        record = self._episode.record
        assert call.request
        if call.request.written:
            for digest in call.request.added:
                record.known.setdefault(digest, NONE)
        call.concurrent, call.restarts = record.concurrent, record.restarts


def _packed(messages: Sequence[Message]) -> bytes | memoryview:
    """The messages without the list's header. MessagePack copies text where JSON has to escape it."""
    try:
        return memoryview(_pack(messages))[1 if len(messages) < 16 else 3 if len(messages) < 65536 else 5 :]
    except (UnicodeEncodeError, TypeError, OverflowError):
        return encode(messages)[:-1]


class _Reviser:
    """Shows the model an environment's rewriting of the history. The transcript keeps what was first shown."""

    def __init__(self, episode: Episode) -> None:
        self._episode = episode
        self._transcript = Transcript(episode.opening, episode.setup.suite.info.rules.name_tool_messages)
        self._shown = list(episode.opening)

    def apply(self, messages: Sequence[Message]) -> Sequence[Message]:
        episode = self._episode
        original = self._transcript.update(episode.record.events, episode.record.contents())
        if len(original) > len(self._shown):
            self._shown += original[len(self._shown) :]
            try:
                self._shown = list(with_names(episode.env.revise(self._shown) or self._shown))
            except Exception as error:
                episode.abort(error)
                raise
        if all(old is new for old, new in zip(original, self._shown, strict=True)):
            return messages
        versions: defaultdict[int, deque[Message]] = defaultdict(deque)
        for old, new in zip(original, self._shown, strict=True):
            if old["role"] != "assistant":
                versions[digest_of(old)].append(new)
        return [found.popleft() if (found := versions.get(digest_of(message))) else message for message in messages]
