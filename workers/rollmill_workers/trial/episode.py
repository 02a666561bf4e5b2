"""One play of a task: the environment's side of a trial, under the benchmark's rules.

The agent runs in a task of its own and hands in actions. They are carried out here, one at a time, so an agent can
neither interleave two tools nor cut one short, and stopping the agent never disturbs the environment.
"""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NoReturn

from rollmill_envs.content import as_content, with_names, with_urls
from rollmill_envs.grade import Grade
from rollmill_envs.protocol import Ending, Environment, Message, Observation
from rollmill_envs.running.sandboxed import sandbox_of
from rollmill_workers.messages import Lease
from rollmill_workers.models.turn import CallError, Turn
from rollmill_workers.models.wire.codec import parse_arguments
from rollmill_workers.trial.commands import note_commands, note_files
from rollmill_workers.trial.crashes import AgentFailed, grade_of_crash, outcome_of
from rollmill_workers.trial.events import NONE, Action, End, Event, ModelCall, Opening, digest_of
from rollmill_workers.trial.faults import FAULTS, draw_fault
from rollmill_workers.trial.prompts import NO_TOOLS, shared_prompt
from rollmill_workers.trial.record import Record
from rollmill_workers.trial.replay import Replay
from rollmill_workers.trial.setup import OpenGateway, Setup
from rollmill_workers.trial.stalls import STALLED
from rollmill_workers.trial.transcript import Transcript, result_message
from rollmill_workers.trial.watch import AGENT_CODE, GAVE_UP_WHEN_HELD, LONG_HELD_S, NOTICEABLE_S, Watch

RESET, RESPOND, GRADE, CLOSE = (f"the environment's {step}" for step in ("reset", "respond", "grade", "close"))
_CUT = {"length": "output_limit", "refusal": "refusal"}
_GRACE_S = 5.0
"""For an agent's own clean-up, once it has been told that the episode is over."""
_MOST_EVENTS = 100_000


class Episode:
    __slots__ = (
        "_actions",
        "_overheard",
        "_tasks",
        "_told",
        "_wakeup",
        "agent_task",
        "end",
        "env",
        "error",
        "failed_call",
        "gateway",
        "lease",
        "loop",
        "opening",
        "pending",
        "record",
        "replay",
        "setup",
        "steps",
        "system",
        "tool_calls",
        "tools",
        "turns",
        "watch",
    )
    env: Environment
    loop: asyncio.AbstractEventLoop
    """Kept, since asking for it is a system call in Python 3.11."""

    def __init__(self, setup: Setup, lease: Lease, replay: Replay | None = None, restarts: int = 0) -> None:
        self.setup, self.lease, self.replay = setup, lease, replay
        self.record = Record(lease.trial_id, setup.journal, restarts)
        self.watch = Watch(lease.trial_id, setup.markers, setup.tool_turn)
        self.system: tuple[str, ...] = ()
        self.tools = NO_TOOLS
        self.opening: Sequence[Message] = ()
        self.steps = self.tool_calls = 0
        self.turns = 0
        """Assistant messages in the main conversation."""
        self.pending = 0
        """The agent's calls and actions that are under way."""
        self.end: End | None = None
        self.error: BaseException | None = None
        self.failed_call: tuple[str, CallError] | None = None
        """The role whose endpoint failed the trial, and how."""
        self.gateway: OpenGateway | None = None
        self.agent_task: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[Any]] | None = None
        self._actions: list[tuple[Action, asyncio.Future[Message | None]]] = []
        self._wakeup: asyncio.Future[None] | None = None
        self._overheard, self._told = NONE, False
        if replay:
            replay.start(setup, self.record, self.abort)

    # The environment's side

    async def play(self, agent: "Agent") -> End:
        """Run the agent on `env` until the episode ends."""
        loop = self.loop
        await self._reset()
        if stop := self.env.ended_in_reset():
            self.finish(End(stop))
        script = self.replay and self.replay.script()
        acting = self._repeat(*script) if script else self._run_agent(agent)
        self.agent_task = loop.create_task(acting, name=self.lease.trial_id)
        try:
            while not (self.end or self.error):
                if self._actions:
                    await self._perform()
                else:
                    self._wakeup = loop.create_future()
                    await self._wakeup
        finally:
            self.error = self.error or (None if self.end else asyncio.CancelledError())
            self._stop_agent()
            if self.gateway and (output := await self.gateway.close()) and self.end:
                self.end.output = output
        while self.record.concurrent and self.pending and not self.error:  # calls under way go on record first
            self._wakeup = loop.create_future()
            await self._wakeup
        self.raise_if_failed()
        assert self.end
        if sandbox_of(self.env):
            await note_files(self.env, self.end, self.replay)
        if not (self.replay and await self._add_stored(self.end, self.transcript().messages)):
            self.add(self.end)
            if not self.replay or self.replay.live:
                self.record.save()
        return self.end

    async def grade(self, end: End, transcript: Transcript) -> Grade:
        if end.traceback:
            return grade_of_crash(end.traceback)
        self.watch.begin(GRADE)
        grade = await self.env.grade(
            Ending(end.stop_reason, transcript.for_graders(), self.system, transcript.raw_reply)
        )
        self.raise_if_failed()
        if not 0 <= grade.reward <= 1:
            raise ValueError(f"a reward must be between 0 and 1, not {grade.reward!r}")
        return grade

    def transcript(self) -> Transcript:
        transcript = Transcript(self.opening, self.setup.suite.info.rules.name_tool_messages)
        events = self.record.events
        unrecorded = [self.end] if self.end and not self.ended else []
        transcript.update([*events, *unrecorded], self.record.contents())
        return transcript

    @property
    def ended(self) -> bool:
        """The end is on record, so only grading is left."""
        return any(type(event) is End for event in reversed(self.record.events))

    def raise_if_failed(self) -> None:
        """Also where the suite's or the agent's code caught the failure and went on."""
        if self.error:
            raise self.error

    def add(self, event: Event) -> None:
        self.record.events.append(event)
        if self.replay:
            self.replay.advanced()

    async def _add_stored(self, event: Opening | Action | End, shown: Sequence[Message]) -> bool:
        assert self.replay
        if stored := await self.replay.confirm(event, shown):
            self.add(stored)
        return stored is not None

    async def _reset(self) -> None:
        self.watch.begin(RESET)
        prompt, opening = await self.env.reset()
        self.raise_if_failed()
        self.opening = with_names(opening)
        for message in self.opening:
            self.setup.keep(message.get("content"))
        self.system, self.tools = self.setup.adapt(prompt)
        event = Opening(shared_prompt(self.system, self.tools).digest, list(map(digest_of, self.opening)))
        self.record.known.update(dict.fromkeys(event.messages, NONE))
        if not (self.replay and await self._add_stored(event, self.opening)):
            self.add(event)
        self.watch.begin(AGENT_CODE)

    async def _perform(self) -> None:
        """Carry out the oldest action. A million trials may be waiting in here, so it adds no frames to theirs."""
        (action, answer), admission = self._actions.pop(0), self.setup.admission
        arguments = None if action.tool is None else parse_arguments(action.text)
        if stop := self._ruled_out(action, arguments):
            words = action.text if action.tool is None else "" if action.call_id is None else None
            self.finish(End(stop, action.reply, words=words))
            _say_it_is_over(action, answer)
            return
        if self.replay:
            self.replay.busy += 1
        if self.record.results and (action.tool or self.env.has_user) and (turn := self.setup.step(self.lease)):
            await self.watch.hold(turn)
        if action.tool is None:
            self.watch.begin(RESPOND)
            result = await self.env.respond(action.text)
        elif refusal := self._refusal(action, action.tool, arguments):
            result = refusal
        else:
            assert arguments is not None
            self.watch.begin(sys.intern(f"tool {action.tool}"))
            if admission and (turn := admission.enter(self.lease.trial_id)):
                await self.watch.hold(turn)
            started = time.monotonic()
            result = await self.env.call(action.tool, arguments)
            if action.fault and not result.stop:
                result = FAULTS[action.fault]
            else:
                action.fault, action.seconds = None, round(time.monotonic() - started, 3) or None
            if sandbox_of(self.env):
                result = await note_commands(self.env, action, result, self.replay)
        if admission and (turn := admission.go_on(len(self.record.results))):
            self.watch.pause()
            await turn
            self.watch.resume()
        await self._answer(action, answer, result)

    async def _answer(self, action: Action, answer: asyncio.Future[Message | None], result: Observation) -> None:
        rules, record, replay = self.setup.suite.info.rules, self.record, self.replay
        if replay:
            replay.busy -= 1
        self.watch.begin(AGENT_CODE)
        self.raise_if_failed()
        content = (
            result.text
            if result.text is None or isinstance(result.text, str)
            else self.setup.keep(as_content(result.text))
        )
        message = result_message(action, content, rules.name_tool_messages)
        action.result, action.error, action.stop = digest_of(message), bool(result.error), result.stop
        action.concurrent, action.exception = record.concurrent, result.exception
        record.known.setdefault(action.result, NONE)
        record.results.append(content)
        if not (replay and await self._add_stored(action, [message] if message else [])):
            self.add(action)
        if result.stop:
            self.end = End(result.stop, action.reply)  # it wins over an end that the agent reached meanwhile
            _say_it_is_over(action, answer)
        elif not answer.done():
            answer.set_result(with_urls(message) if message and type(content) is list else message)

    def _ruled_out(self, action: Action, arguments: dict[str, Any] | None) -> str | None:
        """The stop reason, if the benchmark ends the episode instead of carrying out this action."""
        rules, turn = self.setup.suite.info.rules, self.turn_at(action.reply)
        if action.call_id is not None:
            if not rules.run_last_calls and self.steps >= self.setup.settings.max_steps:
                return "max_steps"
        elif turn and turn.finish in _CUT and not rules.answer_cut_replies:
            return _CUT[turn.finish]
        if action.reply == NONE or action.reply != self._overheard:
            self._overheard = action.reply
            self.turns += 1
            if turn and turn.calls and action.call_id:
                self.env.expect_calls(len(turn.calls))
            if turn and turn.calls and turn.text:
                self.env.overhear(turn.text)
        return (
            "bad_arguments" if action.tool is not None and arguments is None and rules.bad_arguments_end_trial else None
        )

    def _refusal(self, action: Action, name: str, arguments: dict[str, Any] | None) -> Observation | None:
        """The result of a call that never reaches its tool. An injected timeout does reach it."""
        self.tool_calls += 1
        if arguments is None:
            return self.env.reject(name if action.call_id else "the action", action.text)
        if self.setup.faults:
            action.fault = draw_fault(self.setup.faults, self.lease.seed, self.tool_calls - 1)
        return FAULTS[action.fault] if action.fault and action.fault != "timeout" else None

    def turn_at(self, position: int) -> Turn | None:
        call = None if position == NONE else self.record.events[position]
        return call.turn if type(call) is ModelCall else None

    # The agent's side

    async def act(self, action: Action) -> Message | None:
        """Hand in an action, and wait for the message that answers it."""
        if not self.begin_operation():
            await self.stopped()
        held_s, since = self.watch.held_s, self.setup.stalls.beat_at
        try:
            if self.replay:
                await self.replay.before(action)
            answer: asyncio.Future[Message | None] = self.loop.create_future()
            self._actions.append((action, answer))
            self._wake()
            return await answer
        except asyncio.CancelledError:
            if self.watch.held_s > min(held_s + NOTICEABLE_S, LONG_HELD_S) and not self.end:
                self.abort(AgentFailed(GAVE_UP_WHEN_HELD))
            elif not (self.end or self.error) and self.setup.stalls.held_up(since):
                self.abort(AgentFailed(STALLED))
            raise
        finally:
            self.end_operation()

    def begin_operation(self) -> bool:
        """Count a call or an action as under way, unless the episode is over."""
        if self.end or self.error:
            return False
        if len(self.record.events) > _MOST_EVENTS + 100 * self.setup.settings.max_steps:
            self.finish(End("max_steps"))
            return False
        task = asyncio.current_task(self.loop)
        if task and task is not self.agent_task:
            self._tasks = {other for other in self._tasks or () if not other.done()} | {task}
            self.record.concurrent = True
        self.pending += 1
        return True

    def end_operation(self) -> None:
        self.pending -= 1
        if self.end:
            self._wake()

    async def stopped(self) -> NoReturn:
        """For an agent that goes on after the end. The wait keeps one that catches everything off the processor."""
        if self._told:
            await asyncio.sleep(1)
        self._told = True
        raise asyncio.CancelledError

    def finish(self, end: End) -> None:
        self.end = self.end or end
        self._wake()

    def agent_ended(self, end: End) -> None:
        if self.watch.is_held and self.watch.held_s > NOTICEABLE_S and not (self.end or self.gateway):
            self.abort(AgentFailed(GAVE_UP_WHEN_HELD))  # a gateway knows which calls were still awaited
            return
        try:
            self.finish(self.gateway.explain(end) if self.gateway and not self.end else end)
        except AgentFailed as failure:
            self.abort(failure)

    def abort(self, error: BaseException) -> None:
        """End the trial without a score."""
        self.error = self.error or error
        self._wake()

    def _wake(self) -> None:
        if self._wakeup and not self._wakeup.done():
            self._wakeup.set_result(None)
        self._wakeup = None

    async def _run_agent(self, agent: "Agent") -> None:
        try:
            words = await agent(self)
            if words is not None and not (self.end or self.error):
                if not isinstance(words, str):
                    raise TypeError(f"An agent returns its final reply as a string, or None, not {type(words)}.")
                if self.gateway:  # before the user can end the episode
                    self.gateway.explain(End("finished"))
                await self.act(Action(None, words, None, self.record.reply_saying(words)))
            self.agent_ended(End("finished"))
        except GeneratorExit:
            raise
        except BaseException as error:  # also sys.exit(), which would end the worker
            if not (self.end or self.error):
                outcome = outcome_of(error)
                self.agent_ended(outcome) if isinstance(outcome, End) else self.abort(outcome)

    async def _repeat(self, actions: list[Action], end: End) -> None:
        """Stands in for an agent whose episode has ended, which is never played again."""
        for action in actions:
            await self.act(action)
        self.finish(End(end.stop_reason, end.reply, end.traceback))

    def _stop_agent(self) -> None:
        for _, answer in self._actions:
            answer.cancel()
        for task in self._tasks or ():
            task.cancel()
        if self.replay:
            self.replay.close()
        self.loop.call_soon(self._cancel_agent)  # once it has had its last answer

    def _cancel_agent(self) -> None:
        assert self.agent_task
        if self.error or self.pending:
            self.agent_task.cancel()
        elif not self.agent_task.done():
            self.loop.call_later(_GRACE_S, self.agent_task.cancel)
        self.agent_task = None


Agent = Callable[[Episode], Awaitable[str | None]]


def _say_it_is_over(action: Action, answer: asyncio.Future[Message | None]) -> None:
    if action.tool is None and not answer.done():
        answer.set_result(None)
    else:
        answer.cancel()
