"""A worker's models. A call through one waits for quota, and is retried."""

import asyncio
import random

from rollmill_envs.protocol import Prompt
from rollmill_workers.job import Job, ModelSpec
from rollmill_workers.models.client import Chat, Client, Connections
from rollmill_workers.models.turn import Caller, CallError, Remedy, Turn
from rollmill_workers.quota.gate import Gate


class Model:
    def __init__(self, spec: ModelSpec, client: Client, gate: Gate) -> None:
        self.spec = spec
        self._client = client
        self._gate = gate

    def chat(self, prompt: Prompt) -> Chat:
        return self._client.chat(prompt)

    async def reply(self, chat: Chat, caller: Caller) -> Turn:
        attempts = 0
        while True:
            try:
                turn = await self._client.send(chat, caller, self.spec.endpoint.replicas[0])
            except CallError as error:
                attempts += 1
                if error.remedy in (Remedy.STOP_RUN, Remedy.FAIL_ATTEMPT):
                    raise
                if attempts >= self.spec.endpoint.max_attempts:
                    raise CallError(str(error), Remedy.FAIL_ATTEMPT) from error
                await asyncio.sleep(error.retry_after or random.uniform(0, 0.1 * 2**attempts))
            else:
                self._gate.totals.calls += 1
                self._gate.totals.spent_usd += turn.cost_usd or 0
                return turn


class ModelPool:
    def __init__(self, job: Job, gate: Gate) -> None:
        self._job = job
        self._gate = gate
        self._connections = Connections()
        self._models: dict[int, Model] = {}

    def model(self, spec: ModelSpec) -> Model:
        if id(spec) not in self._models:
            capture = self._job.capture_tokens and any(spec is cell.agent for cell in self._job.cells)
            client = Client(spec, self._job.keys.get(spec.endpoint_name), self._connections, capture)
            self._models[id(spec)] = Model(spec, client, self._gate)
        return self._models[id(spec)]

    async def close(self) -> None:
        await self._connections.close()
