"""A worker's link to the coordinator's quota desk."""

from collections.abc import Callable

from rollmill_workers.job import Job
from rollmill_workers.quota.messages import QuotaGrant, QuotaReport


class Gate:
    def __init__(self, job: Job, wake: Callable[[], None]) -> None:
        self.wake = wake
        self.totals = QuotaReport()

    def report(self) -> QuotaReport:
        report, self.totals = self.totals, QuotaReport()
        return report

    def apply(self, grant: QuotaGrant) -> None:
        pass
