"""The feed over HTTP. A group is lent until it is acknowledged, and comes again if that takes too long."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import islice
from typing import Annotated, Any, TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec import Meta, Struct

from rollmill.feed.api import Feed
from rollmill.feed.errors import FeedError, NoSignalError
from rollmill.feed.groups import Group
from rollmill.serve.access import refusal
from rollmill.sweep.keys import same_host
from rollmill_envs.errors import InputError
from rollmill_envs.hints import check_choice
from rollmill_envs.references import referenced

B = TypeVar("B", bound="_Body")
_MAX_ROLLOUT_TRIALS = 100_000


class _Body(Struct, forbid_unknown_fields=True):
    pass


class _Next(_Body):
    count: Annotated[int, Meta(ge=1, le=10_000)] = 1
    wait: Annotated[float, Meta(ge=0, le=3600)] = 30


class _Ack(_Body):
    group_ids: list[int]


class _Policy(_Body):
    version: int | None = None
    model: str | None = None
    base_url: str | list[str] | None = None


class _Tasks(_Body):
    count: Annotated[int, Meta(ge=1, le=1_000_000)] = 100_000


class _Rollout(_Body):
    task_ids: list[str]
    n: int | None = None


class _Mix(_Body):
    weights: dict[str, float]


class _Evaluate(_Body):
    suites: list[str]
    repeats: Annotated[int, Meta(ge=1, le=10_000)] = 1
    temperature: float | None = 0


class FeedRoutes:
    def __init__(self, feed: Feed, ack_timeout: float) -> None:
        self._feed, self._ack_timeout = feed, ack_timeout
        self._loans: dict[int, asyncio.TimerHandle] = {}
        self._held_error: Exception | None = None
        """It came after some groups of a request, and is the answer to the next."""

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/feed/next", _handler(_Next, self._next)),
            web.post("/feed/ack", _handler(_Ack, self._ack)),
            web.post("/feed/release", _handler(_Body, self._release)),
            web.post("/feed/tasks", _handler(_Tasks, self._tasks)),
            web.post("/feed/rollout", _handler(_Rollout, self._rollout)),
            web.post("/feed/evaluate", _handler(_Evaluate, self._evaluate)),
            web.post("/feed/mix", _handler(_Mix, lambda body: self._feed.set_mix(body.weights))),
            web.post("/feed/policy", _handler(_Policy, self._policy)),
            web.post("/feed/pause", _handler(_Body, lambda _: self._feed.pause())),
            web.post("/feed/resume", _handler(_Body, self._resume)),
            web.get("/feed/state", _handler(_Body, self._state)),
            web.get("/feed/stats", _handler(_Body, self._stats)),
        ]

    def close(self) -> None:
        for timer in self._loans.values():
            timer.cancel()

    async def _next(self, body: _Next) -> Any:
        if held := self._held_error:
            self._held_error = None
            raise held
        groups: list[Group] = []
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(body.wait):
                    while len(groups) < body.count:
                        groups.append(await self._feed.borrow())
        except BaseException as error:
            if groups and isinstance(error, FeedError | NoSignalError):
                self._held_error = error
            else:  # A client that hung up gets nothing.
                for group in groups:
                    self._feed.give_back(group.group_id)
                raise
        # The policy may have moved on while the first of them waited for the last.
        groups = [group for group in groups if self._feed.keep_if_fresh(group.group_id)]
        for group in groups:
            timer = asyncio.get_running_loop().call_later(self._ack_timeout, self._recall, group.group_id)
            self._loans[group.group_id] = timer
        return {"groups": groups} | self._pause_notice()

    async def _ack(self, body: _Ack) -> Any:
        known = []
        for group_id in dict.fromkeys(body.group_ids):
            if timer := self._loans.pop(group_id, None):
                timer.cancel()
            if self._feed.acknowledge(group_id):
                known.append(group_id)
        return {"acknowledged": known}

    async def _release(self, _: _Body) -> Any:
        lent = list(self._loans)
        for group_id in lent:
            self._recall(group_id)
        return {"released": lent} | self._pause_notice()

    def _pause_notice(self) -> dict[str, bool]:
        """A trainer that died in its pause may have left half an update, so only its successor can resume."""
        return {"paused": True} if self._feed.stats.paused else {}

    async def _resume(self, _: _Body) -> None:
        await self._feed.resume()
        self._refuse_if_stopped()

    def _refuse_if_stopped(self) -> None:
        if stopped := self._feed.stats.stopped:
            raise FeedError(stopped)

    async def _tasks(self, body: _Tasks) -> Any:
        ids = await asyncio.to_thread(list, islice(self._feed.task_ids(), body.count + 1))
        return {"task_ids": ids[: body.count], "more": len(ids) > body.count}

    async def _rollout(self, body: _Rollout) -> Any:
        if len(body.task_ids) * (body.n or self._feed.group_size) > _MAX_ROLLOUT_TRIALS:
            raise InputError(f"a request may ask for {_MAX_ROLLOUT_TRIALS:,} trials at most: send several.")
        self._refuse_if_paused()
        return {"groups": await self._feed.rollout(body.task_ids, body.n)}

    async def _evaluate(self, body: _Evaluate) -> Any:
        for suite in body.suites:  # Any other entry would let a client choose what code the server runs.
            check_choice("suite", suite, self._feed.stats.mix)
        self._refuse_if_paused()
        return (await self._feed.evaluate(body.suites, body.repeats, body.temperature)).to_dict()

    def _refuse_if_paused(self) -> None:
        """The client may be the one that paused, and would then wait for ever."""
        if self._feed.stats.paused:
            raise FeedError("the feed is paused: send this again after /feed/resume.")

    async def _policy(self, body: _Policy) -> Any:
        agents = [cell.agent for cell in self._feed.plan.job.cells]
        endpoint = agents[0].endpoint
        in_bodies = referenced([agent.sampling.extra_body for agent in agents])
        has_key = endpoint.api_key_env or endpoint.api_key_command or endpoint.headers or in_bodies
        for url in [body.base_url] if isinstance(body.base_url, str) else body.base_url or ():
            if referenced(url):
                raise InputError("base_url: only the sweep may refer to a variable.")
            if has_key and not any(same_host([url, known]) for known in endpoint.replicas):
                raise InputError("base_url: the endpoint's key goes only to servers that the sweep names.")
        await self._feed.set_policy(body.version, model=body.model, base_url=body.base_url)
        self._refuse_if_stopped()
        return {"version": self._feed.stats.policy_version}

    async def _state(self, _: _Body) -> Any:
        return self._feed.state_dict()

    async def _stats(self, _: _Body) -> Any:
        stats = self._feed.stats
        return vars(stats) | {"drop_rate": stats.drop_rate}

    def _recall(self, group_id: int) -> None:
        self._loans.pop(group_id).cancel()
        self._feed.give_back(group_id)


def _handler(shape: type[B], action: Callable[[B], Awaitable[Any]]) -> Handler:
    async def handle(request: web.Request) -> web.Response:
        try:
            body = msgspec.json.decode(await request.read() or b"{}", type=shape)
        except (ValueError, RecursionError) as error:
            return refusal(400, f"the request's body: {error}")  # its path may hold the token
        try:
            return web.Response(body=msgspec.json.encode(await action(body) or {}), content_type="application/json")
        except (FeedError, NoSignalError) as error:
            return refusal(409, str(error))
        except InputError as error:
            return refusal(400, str(error))

    return handle
