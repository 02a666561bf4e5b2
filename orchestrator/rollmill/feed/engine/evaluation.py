"""An evaluation: an ordinary run of one policy, in a folder of its own inside the feed's."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from itertools import count
from typing import TYPE_CHECKING

import msgspec
import structlog

from rollmill.feed.engine.mix import Mix
from rollmill.feed.errors import FeedError
from rollmill.runtime.launch import Session, execute
from rollmill.spend import Ledger
from rollmill.store.folder import Folder, open_folder, with_suffix
from rollmill.store.manifest import read_manifest
from rollmill.store.reader import StoredRun
from rollmill.store.spend import read_spend
from rollmill.sweep.plan import Plan
from rollmill_workers.messages import Policy

if TYPE_CHECKING:
    from rollmill.reducer.report import Report

_SHARE = "feed/share-"
"""With an evaluation's name, a file of the USD that the feed's stored spending holds for it."""


class Evaluation:
    def __init__(self, session: Session, policy: Policy, mix: Mix, feed: Folder, name: str) -> None:
        self._session, self.policy, self._mix, self._feed, self.name = session, policy, mix, feed, name
        self.out = _address(feed, name)
        self._stop = asyncio.Event()
        self._stop_reason = ""

    def stop(self, reason: str) -> None:
        self._stop_reason = self._stop_reason or reason
        self._stop.set()

    def follow(self, policy: Policy) -> None:
        """Weights that have another name or server leave these as they are."""
        agent, own = self._session.plan.job.cells[0].agent, self.policy
        same_name = (policy.model or agent.name) == (own.model or agent.name)
        servers = {*(policy.replicas or agent.endpoint.replicas)} & {*(own.replicas or agent.endpoint.replicas)}
        if policy.version != own.version and same_name and servers:
            self.stop(
                f"the weights changed from version {own.version} to {policy.version} meanwhile. "
                "Change them inside `feed.paused()`, which waits for evaluations"
            )

    async def run(self, plan: Plan, address: str | None, retries: int) -> "Report":
        await asyncio.to_thread(self._add_notes, plan)
        async with self._funded(plan) as plan:
            for _ in range(retries + 1):  # a further try replays what the policy did
                outcome = await execute(plan, self.out, address=address, stop=self._stop, policy=self.policy)
                arms = outcome.progress.arms
                all_tried = all(arm.scored + arm.errors == arm.planned for arm in arms)
                if outcome.complete or self._stop_reason or not all_tried:
                    break
        error = outcome.progress.last_error
        if self._stop_reason or not (all_tried and any(arm.scored for arm in arms)):
            reason = self._stop_reason or f"{str(outcome.reason).rstrip('.')}{f'. Last error: {error}' * bool(error)}"
            raise FeedError(f"the evaluation is incomplete: {reason}. Its trials are in {self.out}.")
        if not outcome.complete:
            structlog.get_logger().warning("some trials of an evaluation have no score", error=error, run=self.out)
        return await asyncio.to_thread(self._report)

    def _add_notes(self, plan: Plan) -> None:
        name = f" ({self.policy.model})" if self.policy.model else ""
        for cell, selection in zip(plan.manifest.cells, plan.selections, strict=True):
            cell.notes.append(f"policy version {self.policy.version}{name}, stored in evaluations/{self.name}")
            if trained := self._mix.trained_among(selection):
                cell.notes.append(f"Not held out: the feed trains on {trained:,} of these {cell.tasks:,} tasks.")

    def _report(self) -> "Report":
        # Here, as a feed that never evaluates would hold DuckDB for nothing.
        from rollmill.query.tables import open_tables
        from rollmill.reducer.report import Report

        with open_tables(StoredRun(self.out)) as tables:
            return Report([tables])

    @asynccontextmanager
    async def _funded(self, plan: Plan) -> AsyncIterator[Plan]:
        """Its money is the feed's. Half of what is left counts as spent there, on disk too, until the cost is known."""
        recorder, budget = self._session.recorder, plan.job.run.budget_usd
        ledger = recorder.ledger
        share = 0.0 if budget is None else (budget - ledger.spent_usd - ledger.reserved_usd) / 2
        if budget is not None:
            if share <= 0:
                raise FeedError("the evaluation cannot start: the budget (run.budget_usd) is used up.")
            plan = replace(plan, job=replace(plan.job, run=plan.job.run.model_copy(update={"budget_usd": share})))
        ledger.estimated_usd += share
        try:
            await recorder.flush(ledger=True)
            if recorder.failure:
                raise FeedError(f"the evaluation cannot start: {recorder.failure}")
            self._feed.publish(_SHARE + self.name, msgspec.json.encode(share))
            yield plan
        finally:
            _settle(self._feed, ledger, self.name, share)
            await recorder.flush(ledger=True)


def settle_killed(feed: Folder, ledger: Ledger) -> None:
    """Charge the evaluations that a kill ended what their own ledgers have, in place of their shares."""
    for file in feed.names("feed"):
        if file.startswith(_SHARE):
            _settle(feed, ledger, file.removeprefix(_SHARE), msgspec.json.decode(feed.read(file), type=float))


def _settle(feed: Folder, ledger: Ledger, name: str, share: float) -> None:
    spend = read_spend(open_folder(_address(feed, name)))
    feed.remove(_SHARE + name)  # first, so that no crash can give a share back twice
    ledger.reported_usd += spend.reported_usd
    ledger.estimated_usd = max(0.0, ledger.estimated_usd + spend.unreported_usd - share)


def free_name(feed: Folder, version: int, taken: set[str]) -> str:
    names = (f"version-{version}{f'-{number}' * (number > 1)}" for number in count(1))
    return next(name for name in names if name not in taken and not read_manifest(open_folder(_address(feed, name))))


def _address(feed: Folder, name: str) -> str:
    return with_suffix(feed.address, f"/evaluations/{name}")
