"""The coordinator's one contact for rate limits and the budget."""

from rollmill.progress import Progress
from rollmill_workers.job import Job
from rollmill_workers.quota.messages import QuotaGrant, QuotaReport


class QuotaDesk:
    def __init__(self, job: Job, spent_usd: float, shared: bool) -> None:
        self.committed_usd = spent_usd
        self.stop_reason: str | None = None
        self._calls = 0

    async def exchange(self, worker_id: str, report: QuotaReport) -> QuotaGrant:
        self._calls += report.calls
        self.committed_usd += report.spent_usd
        return QuotaGrant()

    async def forget(self, worker_id: str) -> None:
        pass

    def admit(self, cell_index: int) -> bool:
        return True

    def trial_ended(self, cell_index: int, cost_usd: float | None, scored: bool) -> None:
        pass

    def fill(self, progress: Progress) -> None:
        progress.calls = self._calls
        progress.spent_usd = self.committed_usd

    async def close(self) -> None:
        pass
