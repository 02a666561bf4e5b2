"""What trials share: a `House` for each worker, and a `Stage` for each cell."""

from dataclasses import dataclass, field

from rollmill_tasks.loader import load_suite
from rollmill_workers.breadcrumbs import Breadcrumbs
from rollmill_workers.job import Cell, Job
from rollmill_workers.messages import Policy, Reply
from rollmill_workers.models.pool import ModelPool
from rollmill_workers.trial.strategies import Prompter


@dataclass
class House:
    job: Job
    models: ModelPool
    crumbs: Breadcrumbs
    replies: dict[str, list[Reply]] = field(default_factory=dict)
    """Journal entries that have not been handed in yet, by trial."""
    in_tools: dict[str, float] = field(default_factory=dict)
    """When each running tool call began, by trial, oldest first."""
    policy: Policy | None = None

    def set_policy(self, policy: Policy) -> None:
        self.policy = policy

    def scrub(self, text: str) -> str:
        for key in filter(None, self.job.keys.values()):
            text = text.replace(key, "[key]")
        return text


class Stage:
    def __init__(self, house: House, cell: Cell) -> None:
        self.house, self.cell = house, cell
        self.suite = load_suite(cell.source)
        self.rules = self.suite.info.rules
        self.prompter = Prompter(cell.behaviour, self.suite.info)
        self.simulated = cell.simulated
        self.agent = house.models.model(cell.agent)
        self.user = house.models.model(cell.user) if cell.user else None
        self.judge = house.models.model(cell.judge) if cell.judge else None
