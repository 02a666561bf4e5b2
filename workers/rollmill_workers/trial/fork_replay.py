"""The start of a fork: its parent's record, replayed up to the call for which the fork gets a reply of its own."""

from collections.abc import Sequence
from typing import Any

from rollmill_envs.protocol import Message
from rollmill_workers.job import Fork
from rollmill_workers.messages import Stored
from rollmill_workers.trial.events import (
    AGENT,
    JUDGE,
    Action,
    End,
    Event,
    ModelCall,
    Opening,
    digest_of,
    pack,
    request_at,
    split_record,
    unpack,
)
from rollmill_workers.trial.record_replay import RecordReplay

NO_FORK = "The steps that the fork keeps do not replay, so it cannot go on from them"


def replies_in(events: Sequence[Event]) -> list[int]:
    """The positions of the replies of the agent's own model."""
    return [at for at, event in enumerate(events) if type(event) is ModelCall and event.role == AGENT and event.turn]


class ForkReplay(RecordReplay):
    """Other settings give a fork's requests other keys. It must still hold the same conversation."""

    def __init__(self, fork: Fork) -> None:
        events = unpack(split_record(fork.record))
        calls = {at: event for at, event in enumerate(events) if type(event) is ModelCall}
        self._own_systems = {call.request.system for call in calls.values() if call.request}
        last_kept = replies_in(events)[fork.step - 1] if fork.step else -1
        ends = (
            at
            for at, event in enumerate(events)
            if type(event) is End or (at > last_kept and at in calls and calls[at].role.startswith(AGENT))
        )
        for call in calls.values():
            call.restarts = 0
            if call.turn and call.role in fork.other_models:  # a model's reasoning means nothing to another
                call.turn.native = call.turn.written = None
        super().__init__(Stored("fork", list(map(pack, events[: next(ends, None)])), fork.messages))
        self._changed = fork.changed
        self._unmatched = sorted(self._calls.values()) if fork.changed else []
        self._calls = {} if fork.changed else self._calls

    async def reply(
        self, role: str, key: int, messages: Sequence[Message], system: Sequence[str] = ()
    ) -> ModelCall | None:
        if self._unmatched and role != JUDGE:
            self._match(role, key, list(map(digest_of, messages)), tuple(system))
        return await super().reply(role, key, messages, system)

    def _match(self, role: str, key: int, messages: list[int], system: tuple[str, ...]) -> None:
        """Give this key to the role's first kept call with these messages. A user's come in a fixed order."""
        for position in self._unmatched:
            call = self._events[position]
            assert type(call) is ModelCall
            if call.role != role:
                continue
            if call.request:
                old_system, old_messages = request_at(self._events, position)
                # Branches that run at once may differ in nothing but their system prompts.
                other_branch = self._concurrent and old_system != (system if system in self._own_systems else None)
                if old_messages != messages or other_branch:
                    continue
            call.key, self._calls[key] = key, position
            self._unmatched.remove(position)
            return

    def _differ(self, subject: str, detail: str, got: Any = None) -> None:
        # A fork that keeps a reply also keeps all up to the next one.
        step = len(replies_in(self._events[: len(self._record.events) + 1])) - 1
        last = f" The last step that does is --at {step}." if step >= 0 and self._record.events else ""
        super()._differ(subject, f"{detail}. {NO_FORK}.{last}", got)

    def _contrast(self, stored: Event, event: Opening | Action | End, shown: Sequence[Message]) -> str | None:
        if self._changed and type(stored) is Opening and type(event) is Opening:
            stored.prompt = event.prompt
        return super()._contrast(stored, event, shown)
