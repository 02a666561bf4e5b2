"""What `with Feed(...)` gives."""

from collections.abc import Coroutine, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self, TypeVar

from rollmill.feed.engine.stats import Stats
from rollmill.feed.groups import Group
from rollmill.feed.token_policy import Asker
from rollmill.reducer.report import Report

if TYPE_CHECKING:
    from rollmill.feed.api import Feed

T = TypeVar("T")


class BlockingFeed:
    """The same feed, with calls that block."""

    def __init__(self, feed: "Feed") -> None:
        self._feed = feed
        self.out, self.state_dict, self.task_ids = feed.out, feed.state_dict, feed.task_ids
        self.acknowledge, self.give_back = feed.acknowledge, feed.give_back

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Group:
        return self._next(acknowledge=True)

    def borrow(self) -> Group:
        return self._next(acknowledge=False)

    def rollout(self, task_ids: Iterable[str], n: int | None = None, *, context: Any = None) -> list[Group]:
        return self._block(self._feed._rollout(task_ids, n, Asker(None, context)))

    def evaluate(self, suites: Any, repeats: int = 1, temperature: float | None = 0, *, context: Any = None) -> Report:
        return self._block(self._feed._evaluate(suites, repeats, temperature, Asker(None, context)))

    def set_mix(self, weights: Mapping[str, float]) -> None:
        self._block(self._feed.set_mix(weights))

    def set_policy(
        self, version: int | None = None, *, model: str | None = None, base_url: str | Sequence[str] | None = None
    ) -> None:
        self._block(self._feed.set_policy(version, model=model, base_url=base_url))

    def pause(self) -> None:
        self._feed._own_pause.set(self._block(self._feed._pause()))

    def resume(self) -> None:
        self._block(self._feed.resume())

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.pause()
        try:
            yield
        finally:
            self.resume()

    @property
    def stats(self) -> Stats:
        return self._feed.stats

    def _next(self, *, acknowledge: bool) -> Group:
        while (group := self._feed._poll(acknowledge=acknowledge)) is None:
            self._block(self._feed._wait_for_group())
        return group

    def _block(self, work: Coroutine[Any, Any, T]) -> T:
        future = self._feed._open_thread.submit(work)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C
