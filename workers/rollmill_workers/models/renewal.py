"""A client whose key comes from a command, and is replaced when the endpoint refuses it."""

import time
from typing import Any

from rollmill_envs.errors import InputError
from rollmill_workers.job import ModelSpec
from rollmill_workers.key_command import keys
from rollmill_workers.models.chat import Chat
from rollmill_workers.models.client import Client
from rollmill_workers.models.turn import Caller, CallError, Remedy, Turn

_REFUSALS = (400, 401, 403)
"""For an expired key Gemini answers 400, and Bedrock 403."""
_MOST_RENEWALS = 3
"""For one call. A new key may expire too, while the call waits for a connection."""


def client_type(spec: ModelSpec) -> type[Client]:
    return RenewingClient if spec.key_command else Client


class RenewingClient(Client):
    async def send(self, chat: Chat, caller: Caller, *arguments: Any, **options: Any) -> Turn:
        """A refused call generates nothing, so sending it again is no second draw."""
        waited_s = 0.0 if self._key else await self._renew(caller, "")
        renewals = 0
        while True:
            key = self._key
            try:
                turn = await super().send(chat, caller, *arguments, **options)
            except CallError as error:
                if error.remedy is not Remedy.STOP_RUN or error.status not in _REFUSALS or renewals == _MOST_RENEWALS:
                    raise
                renewals += 1
                waited_s += await self._renew(caller, key)
                if self._key == key:
                    raise
            else:
                turn.queued_s += waited_s
                return turn

    async def _renew(self, caller: Caller, refused: str) -> float:
        """Return the seconds that it took, which are not the model's."""
        assert self._spec.key_command
        started, waiting = time.monotonic(), caller.waiting
        caller.waiting = "a key for the {}'s model"
        try:
            key = await keys.other_than(self._spec.key_command, refused)
        except InputError as error:
            raise CallError(f"endpoint {self._spec.endpoint_name}: {error}", Remedy.STOP_RUN) from None
        finally:
            caller.waiting = waiting
            caller.delayed_s += time.monotonic() - started
        if key != self._key:
            self._use_key(key)
        return time.monotonic() - started
