"""One split of one domain, as a suite."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from rollmill_envs.digest import digest
from rollmill_envs.errors import InputError
from rollmill_envs.protocol import BaseSuite, Call, Message, Rules, SuiteInfo, TaskInfo, TrialContext
from rollmill_tasks.tau_bench.data.layout import pin
from rollmill_tasks.tau_bench.domain import load_domain, read_json
from rollmill_tasks.tau_bench.environment import RESPOND, RESPOND_FIELD, TauEnvironment
from rollmill_tasks.tau_bench.episode import ChatFunction, Episode
from rollmill_tasks.tau_bench.task import Task, TaskRecord
from rollmill_tasks.tau_bench.users import USERS, Prompts, fill

# Raise one when a change could alter an observation or a verdict: older runs then refuse to resume.
BEHAVIOUR_VERSION = "1"
GRADER_VERSION = "1"


class TauBench(BaseSuite):
    def __init__(self, folder: Path, domain: str, split: str, user_strategy: str) -> None:
        self._domain = load_domain(folder / domain)
        self._prompts = read_json(folder / "prompts.json", Prompts)
        self._user_strategy = user_strategy
        records = read_json(folder / domain / f"tasks_{split}.json", list[TaskRecord])
        self._tasks = {str(index): Task(self._domain, record) for index, record in enumerate(records)}
        self._task_ids = tuple(self._tasks)
        self._user_systems: dict[str, Message] = {}
        self.prompt = self._domain.prompt
        """The agent's policy and tool schemas."""
        self.info = SuiteInfo(
            name=f"tau-bench:{domain}" if split == "test" else f"tau-bench:{domain}:{split}",
            rules=Rules(first_call_only=True, bad_arguments_end_trial=True, name_tool_messages=True),
            needs=frozenset({"user"}),
            defaults={"agent": {"temperature": 0, "max_steps": 30}},
            strategies={
                strategy: fill(template, RESPOND_ACTION_NAME=RESPOND, RESPOND_ACTION_FIELD_NAME=RESPOND_FIELD)
                for strategy, template in (("act", self._prompts.agent_act), ("react", self._prompts.agent_react))
            },
            notes=(
                f"tau-bench at {pin().commit[:7]}. An outage is an error here, where upstream scores it 0. "
                "An empty or cut reply of the user's is asked for again, where upstream passes it on.",
                "As upstream, an act or react action in a code fence is said to the user, not carried out.",
            ),
            training="test_split" if split == "test" else "allowed",
            simulated_user=USERS[user_strategy].scripted_lines,
            sources=(folder / domain, folder / "prompts.json"),
        )

    @property
    def task_ids(self) -> Sequence[str]:
        return self._task_ids

    def identity(self) -> Mapping[str, str]:
        return self._domain.identity | {
            "behaviour": BEHAVIOUR_VERSION,
            "grader": GRADER_VERSION,
            "prompts": digest(self._prompts),
            "user_strategy": self._user_strategy,
        }

    def task_identity(self, task_id: str) -> Mapping[str, str]:
        record = self._task(task_id).record
        return {"instruction": digest(record.instruction), "grader": digest([record.actions, record.outputs])}

    def describe(self, task_id: str) -> TaskInfo:
        record = self._task(task_id).record
        solution = [Call(action.name, action.kwargs) for action in record.actions]
        answer = "; ".join(record.outputs) or "Done."
        return TaskInfo(self._domain.name, solution=solution, answer=answer, user=record.instruction)

    def open(self, task_id: str, trial: TrialContext) -> TauEnvironment:
        task = self._task(task_id)
        if trial.user is None:
            return TauEnvironment(task, None)
        user = USERS[self._user_strategy]
        if task_id not in self._user_systems:
            self._user_systems[task_id] = user.system_message(self._prompts, task.record.instruction)
        return TauEnvironment(task, user(trial.user, self._prompts, self._user_systems[task_id]))

    def episode(self, task_id: str | int, user: ChatFunction | None = None) -> Episode:
        """Play one task from plain Python, with `reset`, `step` and `reward`."""
        return Episode(self, str(task_id), user)

    def _task(self, task_id: str) -> Task:
        if task_id not in self._tasks:
            raise InputError(f"{self.info.name} has no task {task_id!r}. Its ids are 0 to {len(self._tasks) - 1}.")
        return self._tasks[task_id]
