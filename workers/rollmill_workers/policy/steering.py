"""How a trainer steers a feed's calls: it holds them during a weight update, and says where they go after it."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from rollmill_workers.job import Job
from rollmill_workers.messages import Policy
from rollmill_workers.models.client import Chat, Client
from rollmill_workers.models.turn import Caller, CallError, Turn
from rollmill_workers.models.wire.http import OnHeaders
from rollmill_workers.trial.speaker import Voice


@dataclass(frozen=True)
class LocalAgentJob(Job):
    """A job whose agent is an object in this process, and not a model at an endpoint."""

    agent: Voice = field(kw_only=True)


class Steering:
    def __init__(self) -> None:
        self._policy = Policy()
        self._going = asyncio.Event()
        self._going.set()

    def follow(self, policy: Policy) -> None:
        self._policy = policy
        if policy.paused:
            self._going.clear()
        else:
            self._going.set()

    async def take_turn(self, attempt: Callable[[Policy], Awaitable[Turn]]) -> Turn:
        """A turn belongs to the policy under which it began. One that an update breaks is taken again, for free."""
        while True:
            while self._policy.paused:
                await self._going.wait()
            policy = self._policy
            try:
                turn = await attempt(policy)
            except CallError:
                if self._policy is policy:
                    raise
            else:
                if turn.policy_version is None:
                    turn.policy_version = policy.version
                return turn


class SteeredClient:
    """Stands in for a model's client. It steers each attempt, so calls that waited for quota or a retry obey too."""

    def __init__(self, client: Client, steering: Steering, *, is_policy: bool) -> None:
        self._client = self._renamed = client
        self._steering, self._is_policy = steering, is_policy
        self.chat = client.chat

    @property
    def max_output_tokens(self) -> int:
        return self._client.max_output_tokens

    async def send(
        self,
        chat: Chat,
        caller: Caller,
        base_url: str,
        on_headers: OnHeaders | None = None,
        max_output: int | None = None,
    ) -> Turn:
        def attempt(policy: Policy) -> Awaitable[Turn]:
            client, url = self._client, base_url
            if self._is_policy and policy.model:
                if self._renamed.model_name != policy.model:
                    self._renamed = client.for_model(policy.model)
                client = self._renamed
            if self._is_policy and policy.replicas:
                url = policy.replicas[caller.repeat % len(policy.replicas)]
            return client.send(chat, caller, url, on_headers, max_output)

        return await self._steering.take_turn(attempt)
