"""What an agent sent to its models in its own words. A record spells out each such message only once."""

import json
from collections.abc import Mapping, Sequence

from rollmill_envs.protocol import Message
from rollmill_envs.secret_filter import as_digested
from rollmill_workers.prefix import shared_length
from rollmill_workers.trial.events import NONE, Event, ModelCall, digest_of, request_at


class Requests:
    def __init__(self, events: Sequence[Event], calls: Mapping[int, ModelCall]) -> None:
        self._events, self._calls = events, calls
        requests = [call.request for call in calls.values() if call.request]
        written = (one.decode() for request in requests for one in request.written)
        self._written = {digest_of(json.loads(as_digested(one))): json.loads(one) for one in written}
        self.has_own = bool(self._written) or len({one.system for one in requests if one.base == NONE}) > 1
        self._system: tuple[str, ...] | None = None
        self._previous: list[int] = []

    def of_reply(self, position: int) -> list[Message]:
        """Those that are new since the last reply that was asked about."""
        if not self.has_own:
            return []
        system, sent = request_at(self._events, position)
        same = shared_length(sent, self._previous)
        changed = system if system != self._system else None
        self._system, self._previous = system, sent
        return self._messages(changed, self._own(sent[same:]))

    def of_side_call(self, position: int) -> tuple[list[Message], int]:
        """Those that it adds to an earlier request, or else that one's last; and how many others it sent."""
        (system, sent), request = request_at(self._events, position), self._calls[position].request
        assert request
        own = self._own(request.added or sent[-1:])
        return self._messages(system, own), len(sent) - len(own)

    def _own(self, digests: Sequence[int]) -> list[Message]:
        return [self._written[digest] for digest in digests if digest in self._written]

    @staticmethod
    def _messages(system: Sequence[str] | None, others: list[Message]) -> list[Message]:
        return [*({"role": "system", "content": text} for text in system or ()), *others]
