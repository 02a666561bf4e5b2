"""One trial: upstream's turns between agent, user and tools, and its two limits."""

from collections.abc import Sequence
from typing import Any

import msgspec

from rollmill_envs.content import as_text
from rollmill_envs.errors import UnusableReply
from rollmill_envs.grade import Grade
from rollmill_envs.protocol import Ending, Environment, Message, Observation, Prompt, TrialContext, acting
from rollmill_tasks.tau2_bench.judge import Line
from rollmill_tasks.tau2_bench.task import Task
from rollmill_tasks.tau2_bench.world import Side, ToolCall

MAX_STEPS = 200
"""A step is a message of the agent's or the user's, or the results of all the calls in one."""
MAX_ERRORS = 10
_STOPS = ("###STOP###", "###TRANSFER###", "###OUT-OF-SCOPE###")


class Conversation(Environment):
    __slots__ = ("_calls", "_errors", "_heard", "_lines", "_open_calls", "_steps", "_stop", "_task", "_trial", "_world")

    def __init__(self, task: Task, trial: TrialContext) -> None:
        self._task, self._trial = task, trial
        self._world = task.start(trial.seed)
        self._heard = [task.user_system]
        """The user's own history, in which it is the assistant."""
        self._lines: list[Line] = []
        self._calls: list[ToolCall] = []
        self._steps = self._errors = 0
        self._open_calls = 0
        """Of the agent's latest reply, those that have not run."""
        self._stop: str | None = None

    async def reset(self) -> tuple[Prompt, Sequence[Message]]:
        greeting = self._task.domain.prompts.greeting
        self._lines.append(("assistant", greeting))
        opening = [{"role": "assistant", "content": greeting}]
        if (words := await self._users_turn(greeting)) is not None:
            opening.append({"role": "user", "content": words})
        return self._task.prompt, opening

    def ended_in_reset(self) -> str | None:
        return self._stop

    def expect_calls(self, count: int) -> None:
        self._close_calls()
        self._open_calls = count
        self._lines.append(("assistant", None))
        self._steps += 1

    def overhear(self, text: str) -> None:
        if self._lines[-1] == ("assistant", None):  # not beside a program's message, which expects no calls
            self._lines[-1] = ("assistant", text)

    async def call(self, name: str, arguments: dict[str, Any]) -> Observation:
        if not self._open_calls:  # written as text, or made by the agent's own code
            self.expect_calls(1)
        if self._stop:
            return Observation("", stop=self._stop)
        result = self._run("assistant", name, arguments)
        if self._open_calls > 1:
            self._open_calls -= 1
        else:
            self._close_calls()
        return Observation(result.text, result.error, self._stop)

    async def respond(self, text: str) -> Observation:
        self._close_calls()
        if not (self._stop or text.strip()):
            self._stop = "empty_reply"
        if not self._stop:
            self._lines.append(("assistant", text))
            self._end_step()
        words = await self._users_turn(text)
        return Observation(words, stop=self._stop)

    async def grade(self, ending: Ending) -> Grade:
        self._close_calls()
        stop_reason = self._stop or ending.stop_reason
        return await self._task.grade(self._calls, self._lines, stop_reason, self._trial.seed, self._trial.judge)

    async def _users_turn(self, heard: str) -> str | None:
        """The user's words, unless the episode ends before it has any."""
        user = acting(self._trial.user)
        self._heard.append({"role": "user", "content": heard})
        while not self._stop:
            reply = await user.chat(self._heard, self._task.user_tools, _check_usable)
            words: str | None = reply["content"]
            self._lines.append(("user", words or None))
            if not (calls := reply.get("tool_calls")):
                assert words
                self._heard.append({"role": "assistant", "content": words})
                self._stop = "user_stop" if any(stop in words for stop in _STOPS) else None
                self._end_step()
                return words
            self._steps += 1
            self._heard += [reply, *[await user.call(call, self._run_for_user) for call in calls]]
            self._end_calls()
        return None

    async def _run_for_user(self, name: str, arguments: dict[str, Any]) -> Observation:
        return self._run("user", name, arguments)

    def _run(self, side: Side, name: str, arguments: dict[str, Any]) -> Observation:
        self._calls.append(call := ToolCall(name, arguments, side))
        result = self._world.run(call)
        self._errors += result.error
        self._lines.append(("tool", as_text(result.text)))
        return result

    def _close_calls(self) -> None:
        """An agent of the user's own may leave out some of a reply's calls."""
        if self._open_calls:
            self._open_calls = 0
            self._end_calls()

    def _end_calls(self) -> None:
        self._world.environment.sync_tools()
        self._end_step()

    def _end_step(self) -> None:
        """A limit also overrules a goodbye in the same step."""
        self._steps += 1
        if self._errors >= MAX_ERRORS:
            self._stop = "too_many_errors"
        elif self._steps >= MAX_STEPS:
            self._stop = "max_steps"


def _check_usable(reply: Message) -> None:
    """Upstream starts the whole episode again after such a reply."""
    words, calls = reply["content"] or "", reply.get("tool_calls", ())
    if not (calls or words.strip()):
        raise UnusableReply("The simulated user's reply is empty.", words)
    for call in calls:
        try:
            msgspec.json.decode(call["function"]["arguments"].strip() or "{}", type=dict)
        except (ValueError, RecursionError, msgspec.DecodeError):
            name = call["function"]["name"]
            raise UnusableReply(f"The simulated user's arguments for {name} are not a JSON object.", words) from None
