"""How a trainer steers a feed's calls: it holds them during a weight update, and says where they go after it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

from rollmill_envs.protocol import Prompt
from rollmill_workers.job import Job
from rollmill_workers.messages import Policy
from rollmill_workers.models.chat import Chat, ChatModel
from rollmill_workers.models.retries import MissingPolicy
from rollmill_workers.models.tokens.history import Interrupted
from rollmill_workers.models.turn import ON_THE_WIRE, Caller, CallError, Remedy, Turn
from rollmill_workers.models.wire.http import OnHeaders
from rollmill_workers.policy.tokens import note_versions
from rollmill_workers.pool import Model


@dataclass(frozen=True)
class LocalAgentJob(Job):
    """A job whose agent is an object in this process, and not a model at an endpoint."""

    agent: ChatModel = field(kw_only=True)


class _Overtaken(Exception):
    """A pause or an update came between a call and its reply."""


class Steering:
    def __init__(self) -> None:
        self.policy = Policy()
        self._going = asyncio.Event()
        self._going.set()

    def follow(self, policy: Policy) -> None:
        self.policy = policy
        if policy.paused:
            self._going.clear()
        else:
            self._going.set()

    async def take_turn(self, caller: Caller, call: Callable[[], Awaitable[Turn]]) -> Turn:
        """Wait out a pause, and call again if an update got in the way. `call` must go through `attempt`."""
        while True:
            caller.waiting = "the end of a pause"
            await self._going.wait()
            caller.waiting = ON_THE_WIRE
            with suppress(_Overtaken):
                return await call()

    async def attempt(self, send: Callable[[Policy], Awaitable[Turn]]) -> Turn:
        """A turn belongs to the policy under which it was sent."""
        policy = self.policy
        if policy.paused:
            raise _Overtaken
        try:
            turn = await send(policy)
        except Interrupted as interrupted:  # It has made progress, so it costs no attempt.
            interrupted.sent_under(policy.version)
            raise _Overtaken from None
        except CallError:
            if self.policy is policy:
                raise
            raise _Overtaken from None
        if turn.policy_version is None:
            turn.policy_version = policy.version
        note_versions(turn)
        return turn


class SteeredModel:
    """Stands both before a model and in place of its client.

    Calls wait out a pause before they take quota, and one that was already waiting for quota or a retry obeys too.
    """

    def __init__(self, model: Model, steering: Steering, *, is_policy: bool) -> None:
        self._model, self._steering, self._is_policy = model, steering, is_policy
        self._client = self._renamed = model.client
        model.client = self  # type: ignore[assignment]

    def chat(self, prompt: Prompt) -> Chat:
        return self._client.chat(prompt)

    async def reply(self, chat: Chat, caller: Caller) -> Turn:
        return await self._steering.take_turn(caller, lambda: self._model_for(caller).reply(chat, caller))

    def _model_for(self, caller: Caller) -> Model:
        if self._is_policy and (urls := self._steering.policy.replicas):
            if urls != self._model.urls:
                self._model = self._model.at(urls)
            if caller.replica >= len(urls):
                caller.replica = -1
        return self._model

    async def send(
        self, chat: Chat, caller: Caller, base_url: str, on_headers: OnHeaders | None, max_output: int | None
    ) -> Turn:
        def send_under(policy: Policy) -> Awaitable[Turn]:
            client = self._client
            if self._is_policy and policy.model:
                if self._renamed.model_name != policy.model:
                    self._renamed = client.for_model(policy.model)
                client = self._renamed
            if self._is_policy and policy.replicas and base_url not in policy.replicas:
                raise _Overtaken
            return client.send(chat, caller, base_url, on_headers, max_output)

        try:
            return await self._steering.attempt(send_under)
        except CallError as error:
            policy = self._steering.policy
            if error.remedy is Remedy.STOP_RUN and self._is_policy and (policy.model or policy.replicas):
                advice = "Load the policy there, or name another with set_policy; then ask again."
                raise MissingPolicy(f"{error}. {advice}", Remedy.FAIL_ATTEMPT, billable=error.billable) from None
            raise
