"""Tasks, listed or generated."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import Enum
from types import MappingProxyType
from typing import Any, overload

from rollmill_envs.checks import Check
from rollmill_envs.errors import InputError
from rollmill_envs.images import Content, shows_images
from rollmill_envs.protocol import Call, HelperRole, TaskInfo
from rollmill_envs.sandbox.settings import Sandbox
from rollmill_envs.state.copying import private_copy
from rollmill_envs.tools import Tool

StatePath = str | tuple[str, ...]
"""`table.key.field`, to any depth. Each part may be a glob; use a tuple for keys that contain dots."""
_SHORT_CHARS = 100


@dataclass(frozen=True, eq=False, slots=True)
class Task:
    """One job for the agent. Of `solution`, `checks`, `says` and `grade`, all that are given must hold."""

    id: str
    prompt: Content | None = None
    """The user's first message: text, an `Image`, or a list of both. Without one, the simulated user opens."""
    _: KW_ONLY
    solution: Sequence[Call] | None = None
    """Calls that solve the task. Any route to the same final state passes; `[]` means that nothing may change."""
    match_solution: bool = True
    """False keeps the solution for audits and the simulated model, and leaves grading to the rest."""
    unordered: Sequence[StatePath] = ()
    """Lists whose order does not count, and tables whose new rows may have any keys."""
    ignore: Sequence[StatePath] = ()
    """Parts of the state that may differ from the solution's."""
    checks: Sequence[Check | Callable[..., Any]] = ()
    says: Sequence[str] = ()
    """Words, phrases or numbers that the agent's replies must contain."""
    grade: Callable[..., Any] | None = None
    """Takes the final state and returns a bool, a reward from 0 to 1, a `Grade`, or a dict that has `reward`."""
    state: Mapping[str, Any] | None = None
    """Merged into the suite's state."""
    system: str | None = None
    """Replaces the suite's system text."""
    tools: Sequence[str | Tool | Callable[..., Any]] | None = None
    """Replaces the suite's tools: some of them by name, or the task's own."""
    sandbox: Sandbox | None = None
    """Replaces the suite's sandbox."""
    user: str | None = None
    """Instructions for a simulated user, who answers the agent until the matter is settled."""
    user_tools: Sequence[str | Tool | Callable[..., Any]] = ()
    """The simulated user's own tools, which act on the same state. A solution may call them."""
    answer: str | None = None
    """A final reply that passes after the solution's calls."""
    domain: str | None = None
    group: str | None = None
    """The task's family, where tasks are variations of one another."""
    metadata: Mapping[str, Any] | None = None
    """Anything else, for graders to read. Its numbers, bools and short texts also label the task's rows."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "id", str(self.id))
        for name in ("solution", "unordered", "ignore", "checks", "says", "tools", "user_tools"):
            value = getattr(self, name)
            if value is not None and type(value) is not tuple:
                object.__setattr__(self, name, as_tuple(value))

    @property
    def info(self) -> TaskInfo:
        answer = self.answer or (f"{'; '.join(map(str, self.says))}." if self.says else "Done.")
        metadata = (self.metadata and _short_values(self.metadata)) or None
        return TaskInfo(self.domain, self.group, self.solution, answer, metadata, user=self.user)

    def validate(self) -> None:
        if self.prompt is None and self.user is None:
            raise InputError("it needs a prompt, or a simulated user to open the conversation.")
        if self.user_tools and self.user is None:
            raise InputError("it has user_tools, but no `user` with instructions for whoever uses them.")
        if self.prompt is not None and not (isinstance(self.prompt, str) or shows_images(self.prompt)):
            raise InputError(f"prompt must be a string, an Image, or a list of both, not {self.prompt!r}.")
        for name in ("system", "user", "answer", "domain", "group"):
            if not isinstance(value := getattr(self, name), str | None):
                raise InputError(f"{name} must be a string, not {value!r}.")
        if not isinstance(self.state, Mapping | None):
            raise InputError("state must be a dict of tables.")
        if not all(str(phrase).strip() for phrase in self.says):
            raise InputError("says has an empty phrase, which any reply would contain.")


class _PrivateTask(Task):
    """Its slots start empty, and each is filled when first read: most graders never look at a large `state`."""

    __slots__ = ("_shared",)

    def __getattr__(self, name: str) -> Any:
        value = getattr(object.__getattribute__(self, "_shared"), name)
        if name in ("metadata", "prompt", "solution", "state"):
            value = private_copy(dict(value) if type(value) is MappingProxyType else value)
        object.__setattr__(self, name, value)
        return value


def private_task(task: Task) -> Task:
    """A copy whose data a grader may change without any other trial seeing it."""
    copy = object.__new__(_PrivateTask)
    object.__setattr__(copy, "_shared", task)
    return copy


@dataclass(frozen=True)
class GeneratedTasks:
    """Tasks that are made on demand. `make(id)` must give the same task in every process."""

    ids: Sequence[str]
    """May be lazy and very long, if it has a quick `index`."""
    make: Callable[[str], Task]
    needs: Collection[HelperRole] = ()
    """Name "user" and "judge" here if any task needs them."""


class LazyIds(Sequence[str]):
    """Task ids that are worked out on demand, from their positions and back."""

    def __init__(self, count: int) -> None:
        self._positions = range(count)

    @abstractmethod
    def _at(self, position: int) -> str: ...

    @abstractmethod
    def _find(self, task_id: Any) -> int:
        """Its position, which may be past the end. Raises ValueError if it has none."""

    def __len__(self) -> int:
        return len(self._positions)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            return list(map(self._at, self._positions[index]))
        return self._at(self._positions[index])

    def index(self, value: Any, start: int = 0, stop: int | None = None) -> int:
        if (position := self._find(value)) not in self._positions[start:stop]:
            raise ValueError(f"{value!r} is past the limit")
        return position

    def __contains__(self, value: object) -> bool:
        try:
            self.index(value)
        except ValueError:
            return False
        return True


def _short_values(metadata: Any) -> dict[str, str]:
    short = {}
    for key, value in metadata.items() if isinstance(metadata, Mapping) else ():
        if isinstance(value, Enum):
            value = value.value
        elif getattr(value, "shape", None) == ():  # one of numpy's scalars
            value = value.item()
        if isinstance(key, str) and isinstance(value, str | int | float) and value == value:
            text = str(value).lower() if isinstance(value, bool) else str(value)
            if len(text) <= _SHORT_CHARS and text.isprintable() and key.isprintable():
                short[str.__str__(key)] = text
    return short


def as_tuple(value: Any) -> tuple[Any, ...]:
    """Accept one item where a list of them is meant."""
    if isinstance(value, set | frozenset):
        return tuple(sorted(value, key=str))
    return (value,) if isinstance(value, str | Mapping) or not hasattr(value, "__iter__") else tuple(value)
