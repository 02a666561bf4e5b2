"""What a feed asks of a sampler, and one that favours tasks with a signal."""

import inspect
from typing import Any, Protocol

import msgspec

from rollmill.feed.groups import Group, is_flat
from rollmill_envs.errors import InputError

_METHODS = ("next", "observe", "state_dict", "load_state_dict")
_MOST_REVISITS = 0.85
"""The rest of the visits follow the feed's order, so a task that becomes learnable is found."""
_FLAT_IN_A_ROW = 3
_MOST_TASKS = 4096
"""For each suite. This keeps a checkpoint small."""
_REMEMBERED_GROUPS = 32


class Sampler(Protocol):
    """Chooses the stream's tasks. Its methods are called one at a time on the feed's thread, so keep them quick."""

    def next(self) -> str | None:
        """One of `feed.task_ids()`, or None for the next in the feed's own order.

        If it has a parameter `suite`, the mix chooses the suite, and this gives the id of a task in that.
        Otherwise weights are kept by passing over some of its tasks.
        """

    def observe(self, group: Group) -> None:
        """Take in a scored group of the stream, whether or not it will be delivered."""

    def state_dict(self) -> Any:
        """JSON data."""

    def load_state_dict(self, state: Any) -> None: ...


def check_sampler(sampler: object) -> None:
    if isinstance(sampler, type):
        raise InputError(f"sampler: should be an object and not a class, as in {sampler.__name__}().")
    if missing := [name for name in _METHODS if not callable(getattr(sampler, name, None))]:
        raise InputError(f"sampler: should have the methods {', '.join(_METHODS)}, and lacks {', '.join(missing)}.")
    if any(inspect.iscoroutinefunction(getattr(sampler, name)) for name in _METHODS):
        raise InputError("sampler: its methods should be plain functions, not async ones.")


class _Suite(msgspec.Struct):
    useful: dict[str, int] = {}
    """Tasks that had a signal, with their flat groups since. The one that has waited longest comes first."""
    others: int = 0
    flat_share: float = 0.0
    """Among the latest groups of other tasks."""
    credit: float = 0.0
    graded: bool = False
    """The grader has told a group's trials apart, so `score` is not the only source of a signal."""


class SignalSampler:
    """Returns in turn to the tasks whose groups had unequal rewards, the more often the more other tasks are flat."""

    def __init__(self) -> None:
        self._suites: dict[str, _Suite] = {}

    def next(self, suite: str = "") -> str | None:
        known = self._suites.get(suite)
        if not (known and known.useful):
            return None
        # The first few that are found must not take over the stream.
        known.credit += min(known.flat_share, _MOST_REVISITS, len(known.useful) / (len(known.useful) + 1))
        if known.credit < 1:
            return None
        known.credit -= 1
        task_id = next(iter(known.useful))
        known.useful[task_id] = known.useful.pop(task_id)
        return task_id

    def observe(self, group: Group) -> None:
        known, task_id = self._suites.setdefault(group.suite, _Suite()), group.task_id
        # A penalty for length makes every group unequal, also those in which all trials did the same.
        alike = is_flat([trial.task_reward for trial in group.trials])
        if not (alike or known.graded):
            # All earlier groups were flat by the grader.
            known.graded, known.useful, known.flat_share = True, {}, float(known.others > 0)
        flat = (alike and known.graded) or is_flat([trial.reward for trial in group.trials])
        if task_id in known.useful:
            known.useful[task_id] = known.useful[task_id] + 1 if flat else 0
            if known.useful[task_id] == _FLAT_IN_A_ROW:
                del known.useful[task_id]
            return
        known.others = min(known.others + 1, _REMEMBERED_GROUPS)
        known.flat_share += (flat - known.flat_share) / known.others
        if not flat:
            if len(known.useful) == _MOST_TASKS:
                del known.useful[next(iter(known.useful))]
            known.useful[task_id] = 0

    def state_dict(self) -> dict[str, Any]:
        # Pairs, since the order counts and a writer of JSON may sort keys.
        return {
            name: msgspec.structs.asdict(suite) | {"useful": [list(pair) for pair in suite.useful.items()]}
            for name, suite in self._suites.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        suites = {name: saved | {"useful": dict(saved["useful"])} for name, saved in state.items()}
        self._suites = msgspec.convert(suites, dict[str, _Suite])
