"""Some domains of the benchmark under one toolset, as a suite."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from rollmill_envs.digest import digest
from rollmill_envs.errors import InputError
from rollmill_envs.hints import did_you_mean
from rollmill_envs.protocol import BaseSuite, Prompt, Rules, SuiteInfo, TaskInfo, TrialContext
from rollmill_tasks.automationbench.catalogue import CAPPED_ZAPIER, TaskRow, code_digests, load_catalogue
from rollmill_tasks.automationbench.environment import AutomationEnvironment, Setup
from rollmill_tasks.automationbench.location import declared_version, find_package
from rollmill_tasks.automationbench.stand_ins import START

# Raise one when a change could alter an observation or a verdict: older runs then refuse to resume.
BEHAVIOUR_VERSION = "1"
GRADER_VERSION = "1"
ASIDE = "simple"


def suite(
    path: Path | None = None,
    domains: list[str] | str = "all",
    toolset: Literal["api", "zapier", "limited_zapier"] = "api",
    search_top_k: int | None = None,
    shrink_searches: bool = False,
) -> "AutomationBench":
    """Load a checkout, or else the installed package. `all` is the six scored domains, without `simple`."""
    wanted = domains.replace(",", " ").split() if isinstance(domains, str) else domains
    package = find_package(None if path is None else Path(path))
    if search_top_k is not None and search_top_k < 1:
        raise InputError(f"search_top_k is {search_top_k}. Give 1 or more, or leave it out for no cap.")
    if toolset != "zapier":  # Ignored rather than refused, so that `toolset` can be a matrix axis beside them.
        search_top_k, shrink_searches = None, False
    return AutomationBench(Setup(package, toolset, search_top_k, shrink_searches), wanted)


class AutomationBench(BaseSuite):
    def __init__(self, setup: Setup, domains: Sequence[str]) -> None:
        version = declared_version(setup.package)
        catalogue = load_catalogue(setup.package)
        selected = _select(domains, {task.domain for task in catalogue.tasks.values()})
        self._setup = setup
        self._schemas = catalogue.toolsets[CAPPED_ZAPIER if setup.search_top_k else setup.toolset]
        self._tasks = {name: task for name, task in catalogue.tasks.items() if task.domain in selected}
        self._task_ids = tuple(self._tasks)
        self._prompts: dict[tuple[tuple[str, ...], frozenset[str] | None], Prompt] = {}
        notes = (
            f"AutomationBench {version or f'of undeclared version, in the {catalogue.layout} layout'}.",
            f"Generated ids are seeded, and the clock starts at {START:%Y-%m-%d}; upstream uses the wall clock.",
            "The ChatGPT app and Salesforce's SOSL search call no real model, as upstream without OPENAI_API_KEY.",
        )
        shrunk = ("Earlier search results are cut down to tool names, which upstream's runner does not do.",)
        self.info = SuiteInfo(
            name="automationbench",
            rules=Rules(run_last_calls=False),
            defaults={"agent": {"max_steps": 50}},
            notes=notes + shrunk * setup.shrink_searches,
            aside_domains=(ASIDE,),
            training="allowed" if selected == {ASIDE} else "test_split",
            sources=(setup.package,),
        )

    @property
    def task_ids(self) -> Sequence[str]:
        return self._task_ids

    def identity(self) -> Mapping[str, str]:
        code = code_digests(self._setup.package)
        return {
            "behaviour": BEHAVIOUR_VERSION,
            "apps": digest([code["schema"], code["tools"], code["utils"]]),
            "toolset": digest(
                [self._setup.toolset, self._setup.search_top_k, self._setup.shrink_searches, self._schemas]
            ),
            "grader": digest([GRADER_VERSION, code["rubric"]]),
        }

    def task_identity(self, task_id: str) -> Mapping[str, str]:
        task = self._tasks[task_id]
        return {
            "prompt": digest(task.prompt),
            "state": digest([task.seed_state, task.services, task.granted_tools]),
            "grader": digest(task.assertions),
        }

    def describe(self, task_id: str) -> TaskInfo:
        return TaskInfo(self._tasks[task_id].domain)

    def open(self, task_id: str, trial: TrialContext) -> AutomationEnvironment:
        task = self._tasks[task_id]
        return AutomationEnvironment(self._setup, task, self._prompt(task), trial.seed)

    def _prompt(self, task: TaskRow) -> Prompt:
        system = tuple(message["content"] for message in task.prompt if message["role"] == "system")
        granted = frozenset(task.granted_tools) if self._setup.toolset == "limited_zapier" else None
        if (system, granted) not in self._prompts:
            tools = tuple(schema for name, schema in self._schemas.items() if granted is None or name in granted)
            self._prompts[system, granted] = Prompt(system, tools)
        return self._prompts[system, granted]


def _select(wanted: Sequence[str], known: set[str]) -> set[str]:
    groups = {"all": known - {ASIDE}, "public": known - {ASIDE}} | {domain: {domain} for domain in known}
    for name in wanted or [""]:
        if name not in groups:
            hint, choices = did_you_mean(name, groups), ", ".join(sorted(known))
            raise InputError(f"AutomationBench has no domain {name!r}.{hint} Choose from: all, {choices}.")
    return {domain for name in wanted for domain in groups[name]}
