"""`rollmill.Feed`."""

import asyncio
import os
from collections.abc import AsyncIterator, Coroutine, Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Self, TypeVar

import msgspec
import structlog

from rollmill.feed.blocking import BlockingFeed
from rollmill.feed.engine import planning
from rollmill.feed.engine.core import Engine, open_engine
from rollmill.feed.engine.mix import Mix
from rollmill.feed.engine.records import MAX_GROUP_SIZE, Options, Position
from rollmill.feed.engine.scheduler import Controls
from rollmill.feed.engine.scoring import Score, Scorer
from rollmill.feed.engine.spool import Spool
from rollmill.feed.engine.stats import Stats
from rollmill.feed.engine.tasks import Tasks
from rollmill.feed.engine.thread import LoopThread
from rollmill.feed.errors import FeedError
from rollmill.feed.groups import Group, make_group
from rollmill.feed.samplers import Sampler, check_sampler
from rollmill.feed.token_policy import Asker, LocalPolicy, TokenPolicy
from rollmill.reducer.report import Report
from rollmill.runtime.display import log_to_stderr
from rollmill.runtime.runner import default_out
from rollmill.simulator import serve
from rollmill.store.folder import open_folder
from rollmill.sweep.load import SweepSource, load_sweep
from rollmill_envs.errors import InputError
from rollmill_tasks.origin import Origin
from rollmill_workers.policy.steering import Steering

T = TypeVar("T")


class Feed:
    """Graded groups of trials, for a trainer. Use it in `async with`, or in `with` for blocking calls.

    Args:
        sweep: A sweep file's path, a dict with its keys, or a `Sweep`. Its `repeats` is not used.
        out: The run directory. A feed that is opened on it again goes on where the last one stopped.
        group_size: Trials for each visit to a task.
        max_staleness: The most versions that a delivered group may be behind. None: any number.
        batch_size: Groups that the trainer takes for each version. Default: as many as it took for the last.
        max_ready: No group starts while so many wait. Default: as many as run at once, or a batch if that is more.
        drop_flat: Drop groups whose rewards are all equal.
        patience: Groups in a row without a signal, after which iterating raises `NoSignalError`.
            Default: two passes over the tasks, but from 100 to 1,000.
        retries: Further tries for a trial that ends in an error. Each replays what the policy had done.
        score: From a group to its trials' training rewards. It is called before flat groups are dropped.
        sampler: Chooses the stream's tasks, as `SignalSampler` does. Default: each once in a pass, in a seeded order.
        policy: A token-in, token-out function in this process, to sample in place of the agent's endpoint.
        state: What `state_dict` gave when the trainer's checkpoint was saved.
        allow_test_split: Train on a benchmark's test tasks. Beside other suites, they also need a `weight`.
        address: A Ray cluster to join. Default: the one that this process is on, or else a private one.
        simulate: Sample the simulated model.
        overrides: Values by dotted key, such as `{"run.concurrency": 512}`.
        accept_changes: Go on with `out` after changes to the suite that no replay can check.
    """

    def __init__(
        self,
        sweep: SweepSource,
        *,
        out: str | os.PathLike[str] | None = None,
        group_size: int = 8,
        max_staleness: int | None = 4,
        batch_size: int | None = None,
        max_ready: int | None = None,
        drop_flat: bool = True,
        patience: int | None = None,
        retries: int = 3,
        score: Score | None = None,
        sampler: Sampler | None = None,
        policy: TokenPolicy | None = None,
        state: Mapping[str, Any] | None = None,
        allow_test_split: bool = False,
        address: str | None = None,
        simulate: bool = False,
        overrides: Mapping[str, Any] | None = None,
        accept_changes: bool = False,
    ) -> None:
        given = locals()
        self._options = Origin("Feed").validate(Options, {name: given[name] for name in Options.model_fields})
        try:
            self._state = None if state is None else msgspec.convert(dict(state), Position)
        except (TypeError, ValueError) as error:
            raise InputError(f"state: should be what `state_dict()` gave ({error}).") from None
        if not (score is None or callable(score)):
            raise InputError(f"score: should be a function of a group, not {score!r:.200}.")
        if sampler is not None:
            check_sampler(sampler)
        loaded = load_sweep(sweep, overrides, simulate=simulate)
        self._sweep = planning.training_sweep(planning.for_local_agent(loaded) if policy else loaded)
        self._policy, self._address, self._score, self._sampler = policy, address, score, sampler
        self.plan = planning.training_plan(self._sweep)
        self._mix = Mix(self._sweep, self.plan, allow_test_split)
        self._local: LocalPolicy | None = None
        self._own_pause: ContextVar[int | None] = ContextVar("pause", default=None)
        """The number of the last pause that the caller, or the task that started it, asked for."""
        self.out = f"{default_out(self.plan)}-feed" if out is None else os.fspath(out)
        self._thread: LoopThread[Engine] | None = None
        self._closed_engine: Engine | None = None

    async def __aenter__(self) -> Self:
        thread = self._start(asyncio.get_running_loop())
        try:
            await asyncio.wrap_future(thread.opened)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        with self._stopping() as thread:
            await asyncio.wrap_future(thread.close())

    def __enter__(self) -> BlockingFeed:
        thread = self._start(None)
        try:
            thread.opened.result()
        except BaseException:
            self.__exit__()
            raise
        return BlockingFeed(self)

    def __exit__(self, *_: object) -> None:
        with self._stopping() as thread:
            thread.close().result()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Group:
        return await self._next(acknowledge=True)

    def __iter__(self) -> Iterator[Group]:
        """Outside a `with` block, the feed is open for as long as the loop lasts."""
        if self._thread:
            yield from BlockingFeed(self)
        else:
            with self as feed:
                yield from feed

    async def borrow(self) -> Group:
        """The next group. It counts as undelivered, also after a crash, until it is acknowledged."""
        return await self._next(acknowledge=False)

    def acknowledge(self, group_id: int) -> bool:
        """Return False if the group was already acknowledged, or was given back and has since been dropped."""
        return self._open_thread.call(lambda: self._engine.scheduler.acknowledge(group_id))

    def give_back(self, group_id: int) -> None:
        """Have a borrowed group delivered again, unless it is stale by now."""
        self._open_thread.call(lambda: self._engine.scheduler.take_back(group_id))

    def keep_if_fresh(self, group_id: int) -> bool:
        """Drop a borrowed group that has turned stale. Return whether it is still borrowed."""
        return self._open_thread.call(lambda: self._engine.scheduler.keep_if_fresh(group_id))

    async def rollout(self, task_ids: Iterable[str], n: int | None = None, *, context: Any = None) -> list[Group]:
        """A group of `n` trials for each task, in order and unfiltered. `context` is handed to a `TokenPolicy`.

        Raises:
            FeedError: A trial still ended in an error after its retries.
        """
        return await self._rollout(task_ids, n, Asker(asyncio.get_running_loop(), context))

    async def _rollout(self, task_ids: Iterable[str], n: int | None, asker: Asker) -> list[Group]:
        size = self.group_size if n is None else n
        if isinstance(task_ids, str):
            raise InputError(f"rollout takes a list of task ids, as in [{task_ids[:200]!r}].")
        if type(size) is not int or not 1 <= size <= MAX_GROUP_SIZE:
            raise InputError(f"n: should be a whole number from 1 to {MAX_GROUP_SIZE:,}, not {size!r}.")
        self._refuse_in_own_pause("rollout")
        groups = await self._await(self._engine.rollout(list(task_ids), size, asker))
        return [make_group(group.id, group.oldest_version, group.rows) for group in groups]

    async def evaluate(
        self, suites: Any, repeats: int = 1, temperature: float | None = 0, *, context: Any = None
    ) -> Report:
        """A report on the current policy. Its trials are a run in `OUT/evaluations`, and never enter the stream.

        Args:
            suites: Names of the sweep's suites, or further entries as in a sweep's `suites`.
            temperature: None keeps that of training.
            context: Is handed to a `TokenPolicy`.

        Raises:
            FeedError: The evaluation stopped early or scored nothing, or the weights changed under it.
        """
        return await self._evaluate(suites, repeats, temperature, Asker(asyncio.get_running_loop(), context))

    async def _evaluate(self, suites: Any, repeats: int, temperature: float | None, asker: Asker) -> Report:
        async def work() -> Report:
            async with self._engine.evaluation() as evaluation, AsyncExitStack() as stack:
                sweep = planning.evaluation_sweep(self._sweep, self.plan, suites, repeats, temperature)
                plan = await asyncio.to_thread(planning.evaluation_plan, sweep, temperature)
                if sweep.simulate:
                    url = await stack.enter_async_context(serve(plan.job.cells))
                    plan = await asyncio.to_thread(planning.evaluation_plan, sweep, temperature, url)
                if self._local:
                    local = self._local.with_sampling(plan.job.cells[0].agent.sampling)
                    local.steering, local.asker_of = Steering(), lambda _: asker
                    local.steering.follow(evaluation.policy)
                    plan = replace(plan, job=planning.with_local_agent(sweep, plan.job, local))
                return await evaluation.run(plan, self._address, self._options.retries)

        self._refuse_in_own_pause("evaluate")
        return await self._await(work())

    async def set_mix(self, weights: Mapping[str, float]) -> None:
        """Change the named suites' weights. Once this returns, no group of a suite with weight 0 is handed out."""
        await self._await(self._engine.set_mix(weights))

    async def set_policy(
        self, version: int | None = None, *, model: str | None = None, base_url: str | Sequence[str] | None = None
    ) -> None:
        """Say that the weights have changed. Once this returns, every new request is for the new policy.

        Args:
            version: Default: one more than the last. A lower one drops the groups sampled after it.
            model: The name that the new weights have at the endpoint, such as a LoRA adapter's.
            base_url: Their server, or several replicas. It is sent the endpoint's key.
        """
        version = self._engine.policy.version + 1 if version is None else version
        if not hasattr(version, "__index__") or not 0 <= version <= 2**62:
            raise InputError(f"version: should be a whole number from 0 up, such as the step, not {version!r}.")
        changes: dict[str, Any] = {"version": int(version)}
        if self._policy and (model, base_url) != (None, None):
            raise InputError("model and base_url are for an endpoint, and this feed's policy is in this process.")
        if model is not None:
            if not (isinstance(model, str) and model):
                raise InputError(f"model: should be a model's name at the endpoint, not {model!r}.")
            changes["model"] = model
        if base_url is not None:
            changes["replicas"] = planning.replicas_of(self.plan, base_url)
        await self._await(self._engine.steer(**changes))

    async def pause(self) -> None:
        """Once this returns, no request is sent to the policy until `resume`.

        Evaluations are finished first. Other requests in flight go on, and one that is then aborted is sent again.
        """
        self._own_pause.set(await self._pause())

    async def _pause(self) -> int:
        return await self._await(self._engine.pause())

    async def resume(self) -> None:
        await self._await(self._engine.steer(paused=False))

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        await self.pause()
        try:
            yield
        finally:
            await self.resume()

    def state_dict(self) -> dict[str, Any]:
        """The position, the policy, the mix and the sampler's state as JSON data, for `Feed(state=...)`."""
        engine = self._closed_engine
        position = engine.position() if engine else self._open_thread.call(self._engine.position)
        return msgspec.structs.asdict(position)

    @property
    def stats(self) -> Stats:
        if self._closed_engine:
            return self._closed_engine.scheduler.stats()
        return self._open_thread.call(lambda: replace(self._engine.scheduler.stats(), stopped=self._engine.stopped))

    @property
    def group_size(self) -> int:
        return self._options.group_size

    def task_ids(self) -> Iterator[str]:
        """The tasks that are not held out, written as `suite/id` where the sweep has several suites."""
        return Tasks(self.plan).names(self._engine.scheduler.mix if self._thread else self._mix)

    def _start(self, caller_loop: asyncio.AbstractEventLoop | None) -> LoopThread[Engine]:
        if self._thread or self._closed_engine:
            raise FeedError("a feed can be opened only once: make another, with the same `out`.")
        log_to_stderr()
        self._thread = LoopThread(self._open(caller_loop))
        return self._thread

    @contextmanager
    def _stopping(self) -> Iterator[LoopThread[Engine]]:
        thread = self._open_thread
        self._thread = None
        yield thread
        if thread.opened.exception() is None:
            self._closed_engine = thread.opened.result()

    @asynccontextmanager
    async def _open(self, caller_loop: asyncio.AbstractEventLoop | None) -> AsyncIterator[Engine]:
        async with AsyncExitStack() as stack:
            plan, local = self.plan, None
            if self._sweep.simulate:
                plan = planning.training_plan(self._sweep, await stack.enter_async_context(serve(plan.job.cells)))
            if self._policy:
                local = self._local = LocalPolicy(self._policy, plan.job.cells[0].agent.sampling, caller_loop)
                await local.check(plan)
                plan = replace(plan, job=planning.with_local_agent(self._sweep, plan.job, local))
            else:
                await planning.check_policy(plan, self._state or Spool(open_folder(self.out)).position())
            for notice in (*plan.notices, *self._mix.notices()):
                structlog.get_logger().info(notice)
            scorer = None if self._score is None else Scorer(self._score, caller_loop)
            controls = Controls(self._options, self._mix, self._sampler, scorer)
            engine = await stack.enter_async_context(open_engine(plan, self.out, controls, self._state))
            if local and (engine.policy.model or engine.policy.replicas):
                raise InputError("the saved policy is a model at an endpoint, and this feed's is in this process.")
            if local:
                local.steering, local.asker_of = engine.local_steering, engine.scheduler.context_of
            await stack.enter_async_context(engine.running(self._address))
            yield engine

    @property
    def _open_thread(self) -> LoopThread[Engine]:
        if self._thread is None:
            raise FeedError("the feed is not open: use it inside `async with rollmill.Feed(...) as feed:`, or `with`.")
        return self._thread

    @property
    def _engine(self) -> Engine:
        return self._open_thread.opened.result()

    async def _await(self, work: Coroutine[Any, Any, T]) -> T:
        return await asyncio.wrap_future(self._open_thread.submit(work))

    async def _next(self, *, acknowledge: bool) -> Group:
        while (group := self._poll(acknowledge=acknowledge)) is None:
            await self._wait_for_group()
        return group

    async def _wait_for_group(self) -> None:
        self._refuse_in_own_pause("no group is ready, and asking for one")
        await self._await(self._engine.wait_for_group())

    def _refuse_in_own_pause(self, what: str) -> None:
        """Another task's pause is waited out."""
        if self._engine.policy.paused and self._own_pause.get() == self._engine.pauses:
            raise FeedError(f"{what} would wait for ever, since the feed is paused: do it after the pause.")

    def _poll(self, *, acknowledge: bool) -> Group | None:
        if self._options.drop_flat and self.group_size == 1:
            raise InputError("a group of one is always flat: raise group_size, or pass drop_flat=False.")
        scheduler = self._engine.scheduler
        group = self._open_thread.call(scheduler.deliver if acknowledge else scheduler.lend)
        return None if group is None else make_group(group.id, group.oldest_version, group.rows)
