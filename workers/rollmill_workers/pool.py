"""A worker's models. A call through one waits for quota and money, picks a replica, and is retried."""

import asyncio
import math
import time
from copy import copy
from weakref import WeakValueDictionary

from rollmill_envs.protocol import Prompt
from rollmill_workers.job import Job, ModelSpec
from rollmill_workers.logs import log
from rollmill_workers.models.chat import Chat
from rollmill_workers.models.client import Client
from rollmill_workers.models.first_call import FirstCall
from rollmill_workers.models.renewal import client_type
from rollmill_workers.models.retries import MissingPolicy, Replicas, Retries
from rollmill_workers.models.turn import ON_THE_WIRE, Caller, CallError, Remedy, Turn
from rollmill_workers.models.wire.connections import Connections
from rollmill_workers.quota.client import QuotaClient
from rollmill_workers.quota.estimator import UsageEstimator
from rollmill_workers.quota.queue import Call, CallQueue


class Model:
    def __init__(
        self, spec: ModelSpec, client: Client, calls: CallQueue, replicas: Replicas, first: FirstCall | None = None
    ) -> None:
        self.spec = spec
        self.client = client
        self._first = first
        self._calls = calls
        self._replicas = replicas
        self.urls = spec.endpoint.replicas
        self._max_output = client.max_output_tokens
        self._estimator = UsageEstimator(spec, self._max_output)

    def chat(self, prompt: Prompt) -> Chat:
        return self.client.chat(prompt)

    def at(self, urls: tuple[str, ...]) -> "Model":
        """The same model and quota, on other replicas."""
        moved = copy(self)
        moved.urls, moved._replicas = urls, Replicas(len(urls))
        return moved

    async def reply(self, chat: Chat, caller: Caller) -> Turn:
        """The model's next turn. Raises CallError, with FAIL_ATTEMPT or STOP_RUN, once there is no hope of one."""
        calls, replicas = self._calls, self._replicas
        began_at = now = time.monotonic()
        if self._first and self._first.caller is not caller:
            if await self._goes_alone(caller):
                return await self._reply_alone(chat, caller, began_at)
            now = time.monotonic()
        retries: Retries | None = None
        may_lower_limit = True
        while True:
            call = Call(self._estimator, chat.size, may_lower_limit)
            if not calls.try_start(call, now):
                caller.waiting = "the {}'s quota"
                try:
                    await calls.queue(call, caller.under_way or retries is not None)
                finally:
                    caller.delayed_s += time.monotonic() - now
            caller.waiting = ON_THE_WIRE
            if caller.replica < 0:
                caller.replica = replicas.choose(call.sent_at) if len(self.urls) > 1 else 0
            replica = caller.replica
            replicas.in_flight[replica] += 1
            lowered = call.reserved.max_output
            max_output = lowered or (self._max_output if call.reserved.usd else None)  # a reservation rests on it
            try:
                turn = await self.client.send(chat, caller, self.urls[replica], calls.read_headers, max_output)
            except CallError as error:
                retries = retries or Retries(self.spec.endpoint.max_attempts)
                delay = self._failed(call, caller, error, retries, began_at)
            except BaseException:
                calls.interrupted(call, True, time.monotonic())
                raise
            else:
                replicas.replied(replica)
                calls.replied(call, turn, time.monotonic())
                if lowered is None or turn.finish != "length":
                    turn.queued_s += call.sent_at - began_at
                    return turn
                # The budget cut this reply short, which is not the model's doing and must not be scored.
                may_lower_limit, delay = False, 0
            finally:
                replicas.in_flight[replica] -= 1
            caller.waiting, caller.delayed_s = "a retry of the {}'s call", math.inf
            await asyncio.sleep(delay)
            now = time.monotonic()

    async def _goes_alone(self, caller: Caller) -> bool:
        """Wait, holding no quota, until this call is the first or the first is over."""
        first, began_at = self._first, time.monotonic()
        assert first
        if first.is_over:
            self._first = None
            return False
        caller.waiting = "the {}'s first call"
        try:
            await first.wait(caller)
        finally:
            caller.delayed_s += time.monotonic() - began_at
        return first.caller is caller

    async def _reply_alone(self, chat: Chat, caller: Caller, began_at: float) -> Turn:
        first, waited_s = self._first, time.monotonic() - began_at
        assert first
        try:
            turn = await self.reply(chat, caller)
        except BaseException:
            first.pass_on()
            raise
        first.end()
        turn.queued_s += waited_s
        return turn

    def _failed(self, call: Call, caller: Caller, error: CallError, retries: Retries, began_at: float) -> float:
        now = time.monotonic()
        if isinstance(error, MissingPolicy):  # not a failure of the endpoint, of which many would stop the run
            self._calls.interrupted(call, error.billable, now)
            raise error
        self._calls.failed(call, error, now)
        if error.remedy in (Remedy.RETRY, Remedy.SLOW_DOWN):
            self._replicas.failed(caller.replica, now)
            caller.replica = -1
        try:
            delay = retries.delay(error, now - call.sent_at)
        except CallError:
            self._calls.abandoned(call, began_at)
            raise
        if error.remedy is Remedy.RETRY and not error.unreachable:  # refusals and outages are counted, and can be many
            log.info("a call is tried again", role=caller.role, error=str(error))
        return delay


class ModelPool:
    def __init__(self, job: Job, quota: QuotaClient) -> None:
        self._job = job
        self._quota = quota
        self.connections = Connections()
        self._replicas: dict[str, Replicas] = {}
        self._clients: WeakValueDictionary[object, Client] = WeakValueDictionary()

    def model(self, spec: ModelSpec, *, capture_tokens: bool = False) -> Model:
        # Arms and roles that ask the same of a model share its first call, and what that taught.
        asked = (
            spec.alias,
            spec.name,
            spec.endpoint_name,
            spec.sampling.model_dump_json(),
            spec.defaults,
            capture_tokens,
        )
        if (client := self._clients.get(asked)) is None:
            client = client_type(spec)(spec, self._job.keys.get(spec.endpoint_name), self.connections, capture_tokens)
            self._clients[asked] = client
        replicas = self._replicas.setdefault(spec.endpoint_name, Replicas(len(spec.endpoint.replicas)))
        first = None if spec.endpoint.simulated else client.first_call  # the simulated model refuses no setting
        return Model(spec, client, self._quota.queue_for(spec), replicas, first)

    async def close(self) -> None:
        await self.connections.close()
