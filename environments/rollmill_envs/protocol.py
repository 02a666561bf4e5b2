"""What the agent loop needs from a suite and its environments.

`Suite` implements this for tables and plain functions. Anything else subclasses `BaseSuite` and `Environment`.
A trial is: `reset`, then `call` for each tool call and `respond` for each reply without one, then `grade` and `close`.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar

from rollmill_envs.errors import InfrastructureError
from rollmill_envs.grade import Grade

if TYPE_CHECKING:
    from rollmill_envs.images import Content

Message = dict[str, Any]
"""A message in OpenAI chat form."""

T = TypeVar("T")

HelperRole = Literal["user", "judge"]
Training = Literal["allowed", "test_split", "evaluation_only"]

CONDITIONS = frozenset({"system", "tool_schemas", "toolset", "user_strategy", "search", "clock", "options", "agent"})
"""Keys of a suite's identity that say how its tasks are posed, not what they are. Runs that differ in them compare."""


def changed_parts(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """The keys in which two identities, or two arms' settings, differ."""
    return sorted(name for name in {*old, *new} if old.get(name) != new.get(name))


@dataclass(frozen=True, slots=True)
class Call:
    """One tool call of a task's solution."""

    name: str
    arguments: Mapping[str, Any]
    by_user: bool = field(default=False, repr=False)
    """The simulated user makes it, at the agent's request."""


def call(name: str, /, **arguments: Any) -> Call:
    """Describe one tool call of a task's solution."""
    return Call(name, arguments)


@dataclass(frozen=True, eq=False)
class Prompt:
    """System messages and OpenAI tool schemas. Each object is encoded once, so share one between trials."""

    system: tuple[str, ...]
    tools: tuple[Mapping[str, Any], ...] = ()


@dataclass(frozen=True, slots=True)
class Observation:
    """A tool's result or the user's words."""

    text: "Content | None"
    """Text, an image, or a list of both. None only from `respond`, when the episode ends with nothing more said."""
    error: bool = False
    """The tool refused or failed through the model's doing."""
    stop: str | None = None
    """Set to end the episode; it becomes the row's `stop_reason`."""
    exception: str | None = None
    """The type of an unexpected exception behind the error. The report counts these."""


@dataclass(frozen=True, slots=True)
class Ending:
    """How an episode ended."""

    stop_reason: str
    """An `Observation.stop`, or the loop's own: max_steps, context_overflow, output_limit, refusal, bad_arguments."""
    messages: Sequence[Message]
    """The conversation after the system messages. An action that was written as text is in it as a call or as words."""
    system: Sequence[str] = ()
    """The system messages that the agent was given."""
    raw_reply: str = ""
    """The agent's last message as its model wrote it, reasoning included."""

    @property
    def speech(self) -> list[Message]:
        """The conversation without the agent's reasoning."""
        return [{k: v for k, v in m.items() if k != "reasoning"} if "reasoning" in m else m for m in self.messages]


@dataclass(frozen=True, slots=True)
class Rules:
    """Where benchmarks' agent loops differ."""

    first_call_only: bool = False
    """Of parallel calls only the first runs, and the others are cut from the history."""
    run_last_calls: bool = True
    """Whether calls in the reply that reaches `max_steps` still run."""
    preempting_tools: frozenset[str] = frozenset()
    """A call to one of these runs alone: nothing else in its batch does."""
    bad_arguments_end_trial: bool = False
    """Arguments that are not a JSON object end the episode, instead of giving an error text."""
    answer_cut_replies: bool = False
    """A reply that was cut off or refused is answered like any other, instead of ending the episode."""
    name_tool_messages: bool = False
    """Tool messages carry the tool's `name`."""
    use_partial_helper_replies: bool = False
    """A user's or judge's reply that is empty, or cut off after some text, is used instead of being asked for again."""


class HelperModel(Protocol):
    """The simulated user's or the judge's model. Calls are limited, retried, priced and journaled."""

    async def complete(self, messages: Sequence[Message]) -> str: ...


class RetryingModel(ABC):
    """A `HelperModel` that can ask again when a reply is of no use. Every trial's helpers are of this kind."""

    __slots__ = ()

    @abstractmethod
    async def read(self, messages: Sequence[Message], reader: Callable[[str], T], question: str = "") -> T:
        """What `reader` makes of the first reply for which it does not raise `UnusableReply`."""


class ActingModel(RetryingModel):
    """A simulated user's model as a second agent, with the `chat` and `call` that the first one has."""

    __slots__ = ()

    @abstractmethod
    async def chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] = (),
        check: Callable[[Message], object] | None = None,
    ) -> Message:
        """The first assistant message for which `check` does not raise `UnusableReply`."""

    @abstractmethod
    async def call(self, call: Message, run: Callable[[str, dict[str, Any]], Awaitable[Observation]]) -> Message:
        """Carry out one of a reply's `tool_calls` with `run`, and return the tool message. The row keeps both."""


def acting(model: HelperModel | None) -> ActingModel:
    if not isinstance(model, ActingModel):
        raise InfrastructureError("The task's user has tools, so it needs a model. Set `user: {model: ...}`.")
    return model


def bad_arguments(name: str) -> Observation:
    return Observation(f"Error: the arguments of {name} are not a valid JSON object.", error=True)


async def read_reply(
    model: HelperModel, messages: Sequence[Message], reader: Callable[[str], T], question: str = ""
) -> T:
    """`question` is stored with a judge's reply."""
    if isinstance(model, RetryingModel):
        return await model.read(messages, reader, question)
    return reader(await model.complete(messages))


class Activity:
    """Tells the worker when a trial's code is queueing rather than running. Either call may come from any thread.

    A paused trial's time counts against no timeout, and it is not blamed if its worker dies. Pauses nest.
    """

    __slots__ = ()

    def pause(self) -> None:
        pass

    def resume(self) -> None:
        pass

    async def turn(self, tool: str, rpm: float) -> None:
        """Wait until the whole run's rate allows a call of this tool."""


@dataclass(frozen=True, slots=True)
class TrialContext:
    seed: int
    """Seed generated ids and clocks with this, so that the trial replays."""
    user: HelperModel | None = None
    judge: HelperModel | None = None
    block_timeout: float = 120.0
    """Seconds that synchronous code of the user's may block."""
    parallel_tools: bool = False
    """The sweep declares that synchronous tools may run side by side."""
    activity: Activity = field(default_factory=Activity)


@dataclass(frozen=True, slots=True)
class TaskInfo:
    """What is known about a task without running it. No model under test ever sees this."""

    domain: str | None = None
    group: str | None = None
    """The task's family. Intervals and tests take families as the sample where there are any."""
    solution: Sequence[Call] | None = None
    answer: str = "Done."
    """A final reply that passes after the solution's calls."""
    metadata: dict[str, str] | None = None
    """Short labels, which rows keep and reports can be cut by."""
    verdicts: tuple[str, str] = ("Yes", "No")
    """What a stand-in for the judge says: to approve, and not to."""
    user: str | None = None
    """The simulated user's instructions, which rows keep."""


class Environment(ABC):
    """One trial's world. Exceptions that escape it make the trial an error, not a failure."""

    __slots__ = ()

    @abstractmethod
    async def reset(self) -> tuple[Prompt, Sequence[Message]]:
        """Return the agent's prompt and the messages that open the conversation."""

    @abstractmethod
    async def call(self, name: str, arguments: dict[str, Any]) -> Observation:
        """Run a tool, which may be unknown. The environment may keep and alter `arguments`."""

    async def respond(self, text: str) -> Observation:
        """Answer a reply that has no tool call."""
        return Observation(None, stop="finished")

    @property
    def has_user(self) -> bool:
        """Someone answers what the agent says. Valid after `reset`."""
        return type(self).respond is not Environment.respond

    def ended_in_reset(self) -> str | None:
        """The stop reason, if the episode was over before the agent's first turn."""
        return None

    def expect_calls(self, count: int) -> None:  # noqa: B027
        """Take note that the next call is the first of a reply that makes this many."""

    def overhear(self, text: str) -> None:  # noqa: B027
        """Take note of text that came along with tool calls."""

    def reject(self, name: str, arguments: str) -> Observation:
        """Answer a call whose arguments are not a JSON object."""
        return bad_arguments(name)

    def revise(self, messages: Sequence[Message]) -> Sequence[Message] | None:
        """After a step, return a rewritten history of the same length for the model to see, or None to keep it."""
        return None

    @abstractmethod
    async def grade(self, ending: Ending) -> Grade: ...

    async def close(self) -> None:  # noqa: B027
        """Release what the trial holds. Always called, also after an error or a cancellation."""


@dataclass(frozen=True)
class SuiteInfo:
    name: str
    """The `suite` column. It tells apart task sets whose ids overlap, as in `tau-bench:airline`."""
    rules: Rules = Rules()
    needs: frozenset[HelperRole] = frozenset()
    defaults: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The benchmark's published settings by role, such as {"agent": {"temperature": 0, "max_steps": 30}}."""
    strategies: Mapping[str, str] = field(default_factory=dict)
    """Format instructions for the `act` and `react` agents, where the benchmark has its own."""
    notes: tuple[str, ...] = ()
    """The upstream version and each departure from it. Printed under the suite's table."""
    aside_domains: tuple[str, ...] = ()
    """Domains that are reported apart from the headline score when a run mixes them with others."""
    replayable: bool = True
    """False when tools have effects outside the trial, which must then restart instead of replaying."""
    generated: bool = False
    """Tasks are made on demand from their ids, so there may be too many to list."""
    training: Training = "allowed"
    simulated_user: tuple[str, str] = ("Yes, please go ahead.", "###STOP###")
    """What the simulated model says as the user: to keep going, and to end."""
    sources: tuple[Path, ...] = ()
    """Files and folders that a worker on another machine needs in order to load the suite."""


class BaseSuite(ABC):
    """A set of tasks. One object per process serves all of its trials."""

    info: SuiteInfo

    @property
    @abstractmethod
    def task_ids(self) -> Sequence[str]:
        """Unique ids in a stable order. A generated suite's sequence is lazy, with a quick `index`."""

    @abstractmethod
    def identity(self) -> Mapping[str, str]:
        """Digests or versions of all that the tasks share, by the name that a refused resume shows.

        The same on every machine, and whichever tasks are selected. The key `grader` is for what only grading uses.
        """

    @abstractmethod
    def task_identity(self, task_id: str) -> Mapping[str, str]:
        """The same for one task's own content. A generated suite answers without making the task."""

    @abstractmethod
    def describe(self, task_id: str) -> TaskInfo: ...

    @abstractmethod
    def open(self, task_id: str, trial: TrialContext) -> Environment:
        """Make a fresh environment that shares nothing writable with any other."""

    async def open_async(self, task_id: str, trial: TrialContext) -> Environment:
        """`open`, for a caller that must not block. Trials use this one."""
        return self.open(task_id, trial)
