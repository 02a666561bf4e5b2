"""One split of one domain, as a suite."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from rollmill_envs.digest import digest
from rollmill_envs.errors import InputError
from rollmill_envs.hints import did_you_mean
from rollmill_envs.protocol import BaseSuite, Rules, SuiteInfo, TaskInfo, TrialContext
from rollmill_tasks.tau2_bench.conversation import MAX_ERRORS, MAX_STEPS, Conversation
from rollmill_tasks.tau2_bench.domains import load_domain
from rollmill_tasks.tau2_bench.files import VERSION, files_of, pin
from rollmill_tasks.tau2_bench.task import Task

# Raise one when a change could alter an observation or a verdict: older runs then refuse to resume.
BEHAVIOUR_VERSION = "1"
GRADER_VERSION = "1"


class _Criteria(msgspec.Struct):
    reward_basis: list[str]
    nl_assertions: list[str] | None = None


class _Record(msgspec.Struct):
    evaluation_criteria: _Criteria


class Tau2Bench(BaseSuite):
    def __init__(self, checkout: Path, domain: str, split: str, retrieval: str) -> None:
        self.domain = load_domain(checkout, domain, retrieval)
        self._task_ids = tuple(self.domain.task_ids(split))
        self._tasks: dict[str, Task] = {}
        notes = [
            f"tau2-bench {VERSION} ({pin().commit[:7]}). As upstream, an episode scores 0 at {MAX_STEPS} steps or "
            f"{MAX_ERRORS} tool errors, the user's included.",
            "An empty reply, arguments that are not JSON and a full context window score 0 here. Upstream plays such "
            "an episode again, and leaves it out after four tries.",
        ]
        if self.domain.retrieval:
            notes.append(
                f"Retrieval: {retrieval}. Scores compare only with those of the same variant, and upstream's default "
                "is alltools."
            )
        self.info = SuiteInfo(
            name=f"tau2-bench:{domain}" if split == "base" else f"tau2-bench:{domain}:{split}",
            rules=Rules(bad_arguments_end_trial=True, answer_cut_replies=True, use_partial_helper_replies=True),
            needs=frozenset(("user", "judge") if any(map(self._is_judged, self._task_ids)) else ("user",)),
            defaults={
                "agent": {"temperature": 0, "max_steps": MAX_STEPS // 2},  # at most every other step is the agent's
                "user": {"temperature": 0},
                "judge": {"temperature": 0},
            },
            notes=tuple(notes),
            training="allowed" if split in ("train", "small") else "test_split",
            sources=tuple(checkout / file.path for file in files_of(domain)),
        )

    @property
    def task_ids(self) -> Sequence[str]:
        return self._task_ids

    def identity(self) -> Mapping[str, str]:
        identity = {"behaviour": BEHAVIOUR_VERSION, "grader": GRADER_VERSION, "upstream": pin().commit}
        return identity | ({"search": self.domain.retrieval} if self.domain.retrieval else {})

    def task_identity(self, task_id: str) -> Mapping[str, str]:
        return {"task": digest(bytes(self.domain.records[task_id]))}

    def describe(self, task_id: str) -> TaskInfo:
        return self._task(task_id).info

    def open(self, task_id: str, trial: TrialContext) -> Conversation:
        return Conversation(self._task(task_id), trial)

    def _is_judged(self, task_id: str) -> bool:
        criteria = msgspec.json.decode(self.domain.records[task_id], type=_Record).evaluation_criteria
        return bool(criteria.nl_assertions) and "NL_ASSERTION" in criteria.reward_basis

    def _task(self, task_id: str) -> Task:
        if task_id not in self._tasks:
            if task_id not in self.domain.records:
                raise InputError(f"{self.info.name} has no task {task_id!r}.{did_you_mean(task_id, self._task_ids)}")
            self._tasks[task_id] = Task(self.domain, task_id)
        return self._tasks[task_id]
