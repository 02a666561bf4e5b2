"""The suite: its options, its tasks and what a run records about it."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from rollmill_envs.digest import digest
from rollmill_envs.errors import InputError
from rollmill_envs.protocol import BaseSuite, Call, Environment, Rules, SuiteInfo, TaskInfo, TrialContext
from rollmill_tasks.thinkingbox.checkout import version_of
from rollmill_tasks.thinkingbox.conversation import Conversation, Framework
from rollmill_tasks.thinkingbox.dataset import RELEASE, RELEASE_LIST, Case, read_agent, read_cases, read_scenario
from rollmill_tasks.thinkingbox.domain import Domain
from rollmill_tasks.thinkingbox.helpers import DONE, FRAMEWORK_SOURCES, read_judge_prompt, read_user_prompt
from rollmill_tasks.thinkingbox.search import E5Search, PolicySearch
from rollmill_tasks.thinkingbox.server import load_server

DomainName = Literal["retail", "travel", "auto_insurance", "neobank", "consulting"]

_BEHAVIOUR_VERSION = "1"
_SCENARIO_DATE = datetime(2025, 10, 1, 13, tzinfo=UTC)
DOMAIN_OF_SCENARIO = {
    "sandbox_external_retail": "retail",
    "external_booking_v1": "travel",
    "sandbox_auto_insurance": "auto_insurance",
    "sandbox_neobank_support_v1": "neobank",
    "sandbox_consulting": "consulting",
}
_MAX_STEPS = 100
_DEFAULTS: dict[str, dict[str, object]] = {
    "agent": {"temperature": 1.0, "max_tokens": 4096, "parallel_tool_calls": False, "max_steps": _MAX_STEPS},
    "user": {"temperature": 0.3, "max_tokens": 4096},
    "judge": {"temperature": 0.0, "max_tokens": 128},
}


def suite(
    domain: DomainName | list[DomainName] | None = None,
    path: Path | None = None,
    framework: Path | None = None,
    test_list: Path | None = None,
    search: Literal["bm25", "e5"] = "bm25",
    e5_model: str = "intfloat/e5-small",
    clock: Literal["scenario", "wall"] = "scenario",
) -> BaseSuite:
    """ThinkingBox-Bench from `path`, a checkout of thinkingbox-data, and `framework`, one of thinkingbox."""
    if path is None or not (path / RELEASE_LIST).is_file():
        raise InputError(
            (f"{path}: has no {RELEASE_LIST}. " if path else "thinkingbox needs the benchmark's data. ")
            + f"Run `git clone --branch {RELEASE} https://github.com/microsoft/thinkingbox-data` "
            "and set the suite's `path` to that folder."
        )
    framework = framework or path.parent / "thinkingbox"
    if not (framework / FRAMEWORK_SOURCES).is_dir():
        raise InputError(
            f"{framework}: has no {FRAMEWORK_SOURCES}, which holds the user's and the judge's prompts. Run "
            "`git clone https://github.com/microsoft/thinkingbox` and set the suite's `framework` to that folder."
        )
    cases = read_cases(path, test_list or path / RELEASE_LIST)
    name = "thinkingbox"
    if domain is not None:
        wanted = sorted({domain} if isinstance(domain, str) else set(domain))
        name += ":" + "+".join(wanted)
        cases = [case for case in cases if _domain_name(case) in wanted]
        if not cases:
            raise InputError(f"{test_list or path / RELEASE_LIST}: has no task whose domain is in {wanted}.")
    now = _SCENARIO_DATE if clock == "scenario" else None
    return ThinkingBox(name, path, framework, test_list, cases, e5_model if search == "e5" else None, now)


class ThinkingBox(BaseSuite):
    def __init__(
        self,
        name: str,
        path: Path,
        framework: Path,
        test_list: Path | None,
        cases: Sequence[Case],
        e5_model: str | None,
        now: datetime | None,
    ) -> None:
        self._cases = {case.id: case for case in cases}
        self._task_ids = list(self._cases)
        agent = read_agent(path)
        ending_tools = frozenset(tool.name for tool in agent.builtin_tools if tool.is_end_turn)
        self._framework = Framework(read_user_prompt(framework), read_judge_prompt(framework), ending_tools)
        self._domains: dict[str, Domain] = {}
        self._scenario_identities: dict[str, dict[str, str]] = {}
        for scenario_name in dict.fromkeys(case.scenario for case in cases):
            scenario, server = read_scenario(path, scenario_name), load_server(path, scenario_name)
            sources = scenario.world_state[scenario_name].sources
            search = E5Search(sources, e5_model) if e5_model else PolicySearch(sources)
            self._domains[scenario_name] = Domain(scenario_name, scenario, agent, server, search, now)
            self._scenario_identities[scenario_name] = {"scenario": digest(scenario), "tools": server.code_digest}
        self._identity = {
            "behaviour": _BEHAVIOUR_VERSION,
            "agent prompt": digest(agent),
            "user prompt": digest(self._framework.user),
            "grader": digest(self._framework.judge),
            "search": Path(e5_model).name if e5_model else "bm25",
            "clock": now.isoformat() if now else "wall",
        }
        self.info = SuiteInfo(
            name,
            rules=Rules(preempting_tools=ending_tools, answer_cut_replies=True, use_partial_helper_replies=True),
            needs=frozenset(("user", "judge") if any(case.judged for case in cases) else ("user",)),
            defaults=_DEFAULTS,
            notes=_notes(path, framework, e5_model, now),
            training="evaluation_only",
            simulated_user=("Yes, please go ahead.", "Thanks, that is all."),
            sources=(path, framework, *filter(None, [test_list])),
        )

    @property
    def task_ids(self) -> Sequence[str]:
        return self._task_ids

    def identity(self) -> Mapping[str, str]:
        return self._identity

    def task_identity(self, task_id: str) -> Mapping[str, str]:
        case = self._cases[task_id]
        return {"task": digest([case.source, case.judged]), **self._scenario_identities[case.scenario]}

    def describe(self, task_id: str) -> TaskInfo:
        case = self._cases[task_id]
        solution = [Call(call.tool, call.parameters) for call in case.settings.init[case.scenario].golden_calls]
        answer = f"Your request is complete. {DONE}"
        return TaskInfo(_domain_name(case), solution=solution, answer=answer, user=case.settings.user_context)

    def open(self, task_id: str, trial: TrialContext) -> Environment:
        case = self._cases[task_id]
        return Conversation(self._framework, self._domains[case.scenario], case, trial)


def _domain_name(case: Case) -> str:
    return DOMAIN_OF_SCENARIO.get(case.scenario, case.scenario)


def _notes(path: Path, framework: Path, e5_model: str | None, now: datetime | None) -> tuple[str, ...]:
    ranking = f"{e5_model} embeddings" if e5_model else "BM25"
    return (
        f"ThinkingBox-Bench: data at {version_of(path)}, prompts at {version_of(framework)}. For evaluation only.",
        f"Policy search ranks by {ranking} in the process; upstream uses a Typesense server with e5-small.",
        *([f"Tools see the scenarios' date, {now:%Y-%m-%d %H:%M} UTC; upstream's see the real time."] if now else []),
        f"A trial ends and is graded after agent.max_steps replies ({_MAX_STEPS} unless set), or when it "
        "overflows the context; upstream has no step cap.",
        "As upstream, an empty reply of the user's becomes \"I don't know.\", a cut reply of the user's or the "
        "judge's is used as it is, and a judge that does not say yes has said no.",
    )
