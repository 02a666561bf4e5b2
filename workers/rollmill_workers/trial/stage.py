"""What trials share: a `House` for each worker, and a `Stage` for each cell."""

from dataclasses import dataclass, field

from rollmill_tasks.loader import load_suite
from rollmill_workers.crash_markers import CrashMarkers
from rollmill_workers.host.capacity import ToolAdmission
from rollmill_workers.job import Cell, Job, ModelSpec
from rollmill_workers.messages import Policy, Reply
from rollmill_workers.policy.steering import LocalAgentJob, SteeredModel, Steering
from rollmill_workers.pool import ModelPool
from rollmill_workers.trial.journal import Journal, NoJournal
from rollmill_workers.trial.speaker import Learner, Speaker, Voice
from rollmill_workers.trial.strategies import Prompter


@dataclass
class House:
    job: Job
    models: ModelPool
    markers: CrashMarkers
    replies: dict[str, list[Reply]] = field(default_factory=dict)
    """Journal entries that have not been handed in yet, by trial."""
    in_tools: dict[str, float] = field(default_factory=dict)
    """When each running tool call began, by trial, oldest first."""
    admission: ToolAdmission = field(default_factory=ToolAdmission)
    steering: Steering = field(default_factory=Steering)

    def set_policy(self, policy: Policy) -> None:
        self.steering.follow(policy)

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
        job = house.job
        self.agent_type = Learner if job.capture_tokens else Speaker
        self.journal_type = NoJournal if job.capture_tokens or isinstance(job, LocalAgentJob) else Journal
        self.agent = job.agent if isinstance(job, LocalAgentJob) else self._voice(cell.agent)
        self.user = self._voice(cell.user) if cell.user else None
        self.judge = self._voice(cell.judge) if cell.judge else None

    def _voice(self, spec: ModelSpec) -> Voice:
        model, agent = self.house.models.model(spec), self.cell.agent
        # A weight update also interrupts a user or a judge that the policy's server plays.
        if not (self.house.job.capture_tokens and spec.endpoint_name == agent.endpoint_name):
            return model
        if isinstance(model.client, SteeredModel):  # cells can share a model
            return model.client
        return SteeredModel(model, self.house.steering, is_policy=spec is agent)
