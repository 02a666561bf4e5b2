"""Replaying a record of events.

A replaying trial builds its record anew, and each event must be the stored one at that position. Models are answered
from the stored record; tools really run again.
"""

import asyncio
import re
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from rollmill_envs.protocol import Message
from rollmill_workers.messages import Stored
from rollmill_workers.trial.events import (
    AGENT,
    JUDGE,
    Action,
    Commands,
    End,
    Event,
    Files,
    ModelCall,
    Opening,
    digest_of,
    request_at,
    unpack,
)
from rollmill_workers.trial.record import Record
from rollmill_workers.trial.replay import Checked, Outwaited, Replay, contrast
from rollmill_workers.trial.setup import Setup

PATIENCE_S = 10.0
"""How much longer than the stored trial took a replay waits for its next event, before that is taken not to come."""
_BLOCKED_S = 1.0
"""The same, while the agent waits for something that an ended record lacks."""
_SETTLING_TURNS = 8
"""Of the event loop, in which the agent acts on one reply before it gets the next, as it did when they took time."""
_LOOK_S = 0.2
_SQL_TIME = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d")


class RecordReplay(Replay):
    def __init__(self, stored: Stored) -> None:
        super().__init__(stored)
        events = unpack(stored.entries)
        calls = [event for event in events if type(event) is ModelCall]
        self._verdicts = {call.key: call for call in calls if call.role == JUDGE}
        """A judge's replies come in no order that matters."""
        # An unusable call with no reply only counts a restart.
        self._events = [
            e for e in events if not (type(e) is ModelCall and (e.role == JUDGE or (e.unusable and not e.turn)))
        ]
        self._calls = {event.key: at for at, event in enumerate(self._events) if type(event) is ModelCall}
        self._actions = [at for at, event in enumerate(self._events) if type(event) is Action]
        self._claimed: set[int] = set()
        self._done = 0
        """How many actions have been confirmed."""
        self._concurrent = any(type(event) in (ModelCall, Action) and event.concurrent for event in events)  # type: ignore[union-attr]
        self._end = next((event for event in events if type(event) is End), None)
        self._without_agent = self._end is not None and self.mode in ("resume", "regrade", "check grading")
        if self.mode == "check" and not stored.paced and self._end and self._end.stop_reason == "timeout":
            self._without_agent = True  # the same program would not be stopped at the same point again
        self._files = self._end.files if self._end else None
        used = [event.commands for event in events if type(event) is Action and event.commands]
        self._restores = self._files is not None and self._files.data is not None
        self._files_suffice = self._restores and all(one.elsewhere == "" and one.text is not None for one in used)
        may_differ = self.mode == "reuse" or (self.mode == "check" and stored.changed)
        self._takes_stored_output = self._without_agent or not may_differ
        if self._files and self._takes_stored_output:
            # A program's part of the files is not among the actions, and a tool may have copied it elsewhere.
            by_a_program = any(call.request and call.request.models_s is not None for call in calls)
            self._without_agent = self._files_suffice or not by_a_program
        self._abandoned: dict[int, ModelCall] = {}
        """By key, calls that the agent has given up on before their turn."""
        self._over = self._redrawn = False
        self._waiting: dict[asyncio.Future[None], tuple[int, float, float]] = {}
        """For how many events each waits, for how long, and for how long it has with nothing happening."""
        self._timer: asyncio.TimerHandle | None = None
        self.stop_reason, self.paid = self._end.stop_reason if self._end else None, bool(calls)
        self.grading_failed = self._end is not None and self._end.grading_failed
        self.restarts = max((call.restarts for call in calls), default=0)

    def start(self, setup: Setup, record: Record, abort: Callable[[BaseException], None]) -> None:
        super().start(setup, record, abort)
        # Replayed calls take no time, so a replay can be that far ahead of the agent's own work and its timers.
        self._lead_s = min(sum(map(_seconds, self._events)), setup.run.tool_timeout)
        record.concurrent = self._concurrent

    def script(self) -> tuple[list[Action], End] | None:
        if not (self._without_agent and self._end):
            return None
        actions = (event for event in self._events if type(event) is Action)
        return [Action(action.tool, action.text, action.call_id, action.reply) for action in actions], self._end

    async def reply(
        self, role: str, key: int, messages: Sequence[Message], system: Sequence[str] = ()
    ) -> ModelCall | None:
        if role == JUDGE:
            return self._verdict(key)
        position, subject = self._calls.get(key), f"a request to the {role}'s model"
        if self._was_abandoned(key):
            await self._await_giving_up(self._calls[key], subject)
            self._count_restart()
            return None
        if self.live:
            return None
        if position is None:
            shown = "" if self.mode == "reuse" else self._contrast_request(role, messages, system)
            await self._unknown(subject, f"it is not one that was stored{shown}", key)
            return None
        call = self._events[position]
        assert type(call) is ModelCall and call.turn
        held_s = max(0.0, call.turn.latency_s - _jitter(call.turn.latency_s)) if self.stored.paced else 0.0
        if held_s:
            await asyncio.sleep(held_s)
        await self._until(position, subject, "it comes earlier than it did")
        for _ in range(_SETTLING_TURNS if self._concurrent else 0):
            await asyncio.sleep(0)
        self.replayed_s += _seconds(call) - held_s
        return call

    def abandon(self, call: ModelCall, at_end: bool) -> bool:
        if not (self.live or at_end or self._was_abandoned(call.key)):
            self._count_restart()
            self._differ(f"a request to the {call.role}'s model", "it is now given up on")
        if self.live:
            return False
        self._abandoned[call.key] = call
        self.advanced()
        return True

    async def before(self, action: Action) -> None:
        if self.live:
            return
        for number in range(self._done, len(self._actions)):
            if number not in self._claimed and _same_action(self._events[self._actions[number]], action):
                self._claimed.add(number)
                break
        else:
            number = len(self._actions)  # it may have been under way when the record ends
        if number:
            count, expected = self._actions[number - 1] + 1, number < len(self._actions) or not self.ended
            await self._until(count, _subject(action), "it is not what the agent did next", action.text, expected)

    async def confirm(self, event: Opening | Action | End, shown: Sequence[Message]) -> Event | None:
        if self.live:
            return None
        if self.mode.startswith("check") and self._takes_stored_output and self._files and not self._files_suffice:
            self._stop(Checked())  # Its commands may well come out otherwise, with nothing changed.
        if type(event) is End:
            self._over = True
            self.advanced()
        if type(event) is Action:
            position = self._actions[self._done] if self._done < len(self._actions) else None
            self._done += 1
        else:
            position = next((at for at, stored in enumerate(self._events) if type(stored) is type(event)), None)
        if position is None:
            await self._unknown(_subject(event), "it is not in the stored trial", shown)
            return None
        await self._until(position, _subject(event), "it comes earlier than it did")
        stored = self._events[position]
        if not self.live and (detail := self._contrast(stored, event, shown)):
            self._differ(_subject(event), detail, shown)
        if type(stored) is End and type(event) is End:
            stored.files = event.files
        return None if self.live else stored

    def standing_for(self, action: Action) -> Action | None:
        if self.live or not self._takes_stored_output or self._done >= len(self._actions):
            return None
        stored = self._events[self._actions[self._done]]
        assert type(stored) is Action and action.commands
        old, new = stored.commands, action.commands
        if not (old and old.text is not None and _same_action(stored, action) and _same(old.elsewhere, new.elsewhere)):
            return None
        # An ended episode's files are put back at its end, or compared there.
        return stored if self._files or _same(old.effects, new.effects) else None

    def final_files(self, origin: str) -> Files | None:
        return self._files if self._takes_stored_output and self._files and self._files.origin == origin else None

    def advanced(self) -> None:
        if self.live:
            return
        events = self._record.events
        while len(events) < len(self._events) and type(upcoming := self._events[len(events)]) is ModelCall:
            if upcoming.key in self._abandoned:
                events.append(self._abandoned.pop(upcoming.key))
            elif self._without_agent and upcoming.role.startswith(AGENT):
                self.replayed_s += _seconds(upcoming)
                events.append(upcoming)
            elif self._over and upcoming.turn is None:  # the end came before its branch got that far
                events.append(upcoming)
            else:
                break
        if self._end and len(events) == len(self._events):
            events.extend(self._verdicts.values())  # they stay on record, whichever the grader asks for this time
        self._wake()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _verdict(self, key: int) -> ModelCall | None:
        call = None if self.live else self._verdicts.get(key)
        if call is None and self.mode.startswith("check"):
            self._differ("a request to the judge", "it is not one that was stored", key)
        return call

    def _contrast(self, stored: Event, event: Opening | Action | End, shown: Sequence[Message]) -> str | None:
        """How an event differs from the stored one of its kind."""
        if type(stored) is Opening and type(event) is Opening:
            if stored.messages != event.messages:
                return self._was(stored.messages, shown)
            if stored.prompt != event.prompt and self.mode not in ("regrade", "check grading"):
                return "it has another system prompt, or other tools"
        elif type(stored) is Action and type(event) is Action:
            if not _same_action(stored, event):
                return f"it stands where {_subject(stored)} stood"
            if stored.result != event.result:
                return self._was([stored.result], shown) + _cause(stored.commands, event.commands, shown)
            if self._restores and self._takes_stored_output and _may_have_copied(stored.commands, event.commands):
                return "the sandbox's files have come out otherwise, and so may what it changed outside them"
            if (stored.error, stored.stop) != (event.error, event.stop):
                return f"it had error={stored.error}, stop={stored.stop} and now error={event.error}, stop={event.stop}"
        elif type(stored) is End and type(event) is End and stored.stop_reason != event.stop_reason:
            return f"it was {stored.stop_reason} and is now {event.stop_reason}"
        elif type(stored) is End and type(event) is End and self._takes_stored_output:
            return _contrast_files(stored.files, event.files)
        return None

    def _contrast_request(self, role: str, messages: Sequence[Message], system: Sequence[str]) -> str:
        """How a request differs from the role's next stored one."""
        for position in range(len(self._record.events), len(self._events)):
            if type(call := self._events[position]) is ModelCall and call.role == role and call.request:
                old_system, digests = request_at(self._events, position)
                if old_system is not None and old_system != tuple(system):
                    old, new = ([{"content": text} for text in side] for side in (old_system, system))
                    return f"; in its system prompt, {contrast(old, new)}"
                if added := [message for message in messages if digest_of(message) not in digests]:
                    gone = [one for one in map(msgspec.json.decode, call.request.written) if one not in messages]
                    return f"; in its messages, {contrast(gone or None, added)}"
                break
        return ""

    async def _await_giving_up(self, position: int, subject: str) -> None:
        """Wait for the agent to abandon a call again. If it clearly waits longer than it did, that is a difference."""
        limit_s = self._lead_s + PATIENCE_S
        if self.stored.paced:  # its limit may span earlier steps, which have been quicker this time
            waited_s = _seconds(self._events[position])
            tools_s = sum(_seconds(event) for event in self._events[:position] if type(event) is Action)
            limit_s = waited_s + 2 * _jitter(waited_s) + self.replayed_s + tools_s
        if await self._in_time(len(self._events) + 1, limit_s):
            return
        if self.mode == "reuse":
            self._stop(Outwaited(msgspec.structs.replace(self.stored, entries=self.stored.entries[:position])))
        self._differ(subject, f"it was given up on after {_seconds(self._events[position]):.1f} s, and no longer is")

    def _was(self, digests: Sequence[int], shown: Sequence[Message]) -> str:
        stored = [m for m in msgspec.json.decode(self.stored.messages or "[]") if digest_of(m) in digests]
        return contrast(stored[: len(digests)] or None, shown)

    async def _unknown(self, subject: str, detail: str, got: Any = None) -> None:
        """What the record lacks is a difference, unless it was under way, or still to come, when the record ends."""
        if self.mode == "reuse" and len(self._record.events) < len(self._events):
            if self._concurrent and not self.ended:  # it may be no edit, and yet the replies that are left are lost
                self._count_restart()
            self._differ(subject, detail)
        await self._until(len(self._events), subject, detail, got, expected=not self.ended)
        if not self.live:
            self._differ(subject, detail, got) if self.ended else self._exhausted()

    def _was_abandoned(self, key: int) -> bool:
        call = self._events[self._calls[key]] if key in self._calls else None
        return type(call) is ModelCall and call.turn is None

    def _count_restart(self) -> None:
        """A reused trial draws again for a reason that may lie in what the model did. A resume counts its own."""
        if self.mode == "reuse" and not self._redrawn:
            self._redrawn = True
            self._record.restarts += 1

    async def _until(self, count: int, subject: str, detail: str, got: Any = None, expected: bool = True) -> None:
        """Wait until the record has so many events. `expected`: the stored trial may have done what is waiting."""
        if self.live or len(self._record.events) >= count:
            return
        if self._concurrent and not self._over:
            if await self._in_time(count, self._lead_s + PATIENCE_S if expected else _BLOCKED_S):
                return
            self._count_restart()
        self._differ(subject, detail, got)

    async def _in_time(self, count: int, limit_s: float) -> bool:
        """False if nothing happens for `limit_s` before the record has so many events."""
        if self.live:
            return True
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting[turn] = count, limit_s, 0.0
        if not self._timer:
            self._look_later()
        try:
            await turn
        except TimeoutError:
            return False
        finally:
            del self._waiting[turn]
        return True

    def _look_later(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_LOOK_S, self._give_up, len(self._record.events))

    def _give_up(self, seen: int) -> None:
        """Looks are counted rather than seconds, so that a worker that stalls loses no patience."""
        self._timer = None
        idle = not self.busy and len(self._record.events) == seen
        for turn, (count, limit_s, idle_s) in self._waiting.items():
            self._waiting[turn] = count, limit_s, idle_s + _LOOK_S if idle else 0.0
            if idle and idle_s >= limit_s and not turn.done():
                turn.set_exception(TimeoutError())
        if self._waiting:
            self._look_later()

    def _go_live(self) -> None:
        super()._go_live()
        self._record.events.extend(self._abandoned.values())
        self._abandoned.clear()
        self._wake()

    def _wake(self) -> None:
        for turn, (count, _, _) in self._waiting.items():
            if not turn.done() and (self.live or count <= len(self._record.events)):
                turn.set_result(None)


def _same(old: str | None, new: str | None) -> bool:
    return old is not None and old == new


def _cause(old: Commands | None, new: Commands | None, shown: Sequence[Message]) -> str:
    """Why a tool's result may have changed, or the stored one cannot stand for it."""
    if old and new and None in (old.effects, new.effects):
        return "; the sandbox's files cannot be compared, since they are too many or a process stayed in the background"
    if old and new and old.effects != new.effects:
        return "; the sandbox's files or the command's status differ too, as after a git commit, which stores the time"
    if not old and any(_SQL_TIME.search(str(message.get("content"))) for message in shown):
        return "; if the time is SQLite's, Sqlite(..., now=) keeps it the same in new runs"
    return ""


def _may_have_copied(old: Commands | None, new: Commands | None) -> bool:
    return bool(old and new and not (_same(old.elsewhere, new.elsewhere) or _same(old.effects, new.effects)))


def _contrast_files(old: Files | None, new: Files | None) -> str | None:
    if old is None or old is new:
        return None
    if not (new and old.origin == new.origin):
        return "the sandbox starts from other files"
    if old.digest is None or old.digest != new.digest:
        return "the sandbox's files were too large to keep, and have not come out the same"
    return None


def _seconds(event: Event) -> float:
    if type(event) is ModelCall:
        return event.turn.latency_s + event.turn.queued_s if event.turn else event.waited_s
    return (event.seconds or 0.0) if type(event) is Action else 0.0


def _jitter(seconds: float) -> float:
    """By how much the same wait may differ from one play to the next."""
    return 0.2 + seconds / 10


def _same_action(stored: Any, action: Action) -> bool:
    return bool(stored.tool == action.tool and stored.text == action.text and stored.call_id == action.call_id)


def _subject(event: Event) -> str:
    if type(event) is Action:
        return "the user's answer" if event.tool is None else f"the result of {event.tool}"
    return "the opening" if type(event) is Opening else "the episode's end"
