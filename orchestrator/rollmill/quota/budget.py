"""The budget as a cap."""

from rollmill_envs.errors import InputError
from rollmill_workers.job import Job
from rollmill_workers.models.prices import price_of


def require_prices(job: Job) -> None:
    """Refuse a budget that could not be kept."""
    if job.run.budget_usd is None:
        return
    for spec in (spec for cell in job.cells for spec in cell.models):
        if price_of(spec) is None:
            raise InputError(
                f"run.budget_usd: the price of {spec.name!r} is unknown, so the budget cannot be kept. "
                f"Set models.{spec.alias}.price to {{input: ..., output: ...}} in USD per million tokens."
            )
