"""Reset, step and reward as ordinary calls, for use without a sweep or an event loop."""

from collections.abc import Callable, Coroutine, Mapping, Sequence
from copy import deepcopy
from typing import TYPE_CHECKING, Any, TypeVar

from rollmill_envs.grade import Grade
from rollmill_envs.protocol import Ending, Message, Observation, TrialContext

if TYPE_CHECKING:
    from rollmill_tasks.tau_bench.benchmark import TauBench

T = TypeVar("T")
ChatFunction = Callable[[Sequence[Message]], str]


class Episode:
    """One task, played step by step. `user` is the simulated user's model: chat messages in, its next line out."""

    def __init__(self, suite: "TauBench", task_id: str, user: ChatFunction | None) -> None:
        self._suite = suite
        self._task_id = task_id
        self._trial = TrialContext(seed=0, user=_ChatModel(user) if user else None)
        self._start()

    def _start(self) -> None:
        self._environment = self._suite.open(self._task_id, self._trial)
        self._stop_reason = "finished"

    def reset(self) -> str:
        """Restore the database and return the user's opening line, which is empty without a user."""
        self._start()
        _, opening = _finish(self._environment.reset())
        return "".join(message["content"] for message in opening)

    def step(self, name: str, arguments: Mapping[str, Any] | None = None) -> Observation:
        """Run a tool, or `respond` with `content`. The observation's `stop` is set when the episode is over."""
        observation = _finish(self._environment.call(name, deepcopy(dict(arguments or {}))))
        if observation.stop and self._stop_reason == "finished":
            self._stop_reason = observation.stop
        return observation

    def grade(self) -> Grade:
        """The verdict on the episode so far, with its evidence. Asking changes nothing."""
        return _finish(self._environment.grade(Ending(self._stop_reason, ())))

    def reward(self) -> float:
        return self.grade().reward

    def upstream_hash(self) -> str:
        """What upstream's `get_data_hash` gives for the database as it is now."""
        return self._environment.database.upstream_hash()


class _ChatModel:
    def __init__(self, function: ChatFunction) -> None:
        self._function = function

    async def complete(self, messages: Sequence[Message]) -> str:
        return self._function(list(messages))


def _finish(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never waits. Unlike `asyncio.run`, this also works in a notebook."""
    try:
        coroutine.send(None)
    except StopIteration as returned:
        result: T = returned.value
        return result
    raise AssertionError("An episode has nothing to wait for.")
