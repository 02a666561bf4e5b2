"""The part of a program's main conversation that never reached the environment, such as calls of its own tools.

The main conversation is the one whose replies act: they call the trial's tools, or speak to its user. What the program
sent along with such a reply belongs to it, and any other call is a side call.
"""

from collections.abc import Iterator, Sequence

import msgspec

from rollmill_envs.protocol import Message
from rollmill_workers.models.turn import assistant_message
from rollmill_workers.trial.events import AGENT, NONE, Event, ModelCall, digest_of, request_at


class OwnWork:
    def __init__(self) -> None:
        self._replies: dict[int, int] = {}
        self._written: dict[int, Message] = {}
        self._sizes: dict[int, int] = {}
        """How many messages each call sent, by its position."""

    def note(self, position: int, call: ModelCall) -> None:
        assert call.request
        self._written |= {digest_of(one): one for one in map(msgspec.json.decode, call.request.written)}
        if call.turn and call.turn.finish != "overflow" and call.role == AGENT:
            self._replies[digest_of(assistant_message(call.turn))] = position
            self._sizes[position] = call.request.shared + len(call.request.added)

    def before(self, events: Sequence[Event], reply: int, shown: int) -> Iterator[int | Message]:
        """What led from the reply at `shown` to this one: replies by position, and the messages that answered them."""
        begun = False
        for digest in request_at(events, reply)[1] if reply in self._sizes else ():
            if (position := self._replies.get(digest, NONE)) != NONE:
                if begun := shown < position < reply:
                    yield position
            elif begun and digest in self._written:
                yield self._written[digest]

    def last(self, events: Sequence[Event], shown: int) -> int:
        """Where no reply says the last words: the end of the longest conversation that goes on from `shown`."""
        later = [position for position in self._sizes if position > shown]
        if shown != NONE:
            own = {digest for digest, position in self._replies.items() if position == shown}
            later = [position for position in later if not own.isdisjoint(request_at(events, position)[1])]
        return max(later, key=lambda position: (self._sizes[position], position), default=NONE)
