"""A task, and upstream's verdict on an episode of it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from copy import deepcopy
from functools import cached_property
from typing import Any

from rollmill_envs.grade import Change, CheckResult, Difference, Grade, said
from rollmill_envs.protocol import Call, HelperModel, Message, Prompt, TaskInfo
from rollmill_envs.state.diff import differences, row_changes
from rollmill_tasks.tau2_bench import judge
from rollmill_tasks.tau2_bench.domains import Domain, Schemas, Start
from rollmill_tasks.tau2_bench.judge import Line
from rollmill_tasks.tau2_bench.rows import as_hashed
from rollmill_tasks.tau2_bench.world import Edit, ToolCall, World

_GRADED_ENDINGS = frozenset({"user_stop", "finished"})


class Task:
    """What its trials share. Each part is made when it is first needed."""

    def __init__(self, domain: Domain, task_id: str) -> None:
        self.domain = domain
        self._task = domain.read_task(task_id)
        self._criteria = self._task.evaluation_criteria
        self._basis = {part.value for part in self._criteria.reward_basis}
        self._assertions: list[str] = self._counted("NL_ASSERTION", self._criteria.nl_assertions)

    @cached_property
    def info(self) -> TaskInfo:
        solution = [Call(step.name, step.arguments, step.requestor == "user") for step in self._criteria.actions]
        answer = "; ".join(self._criteria.communicate_info or ()) or "Done."
        verdicts, user = judge.verdicts(self._assertions), str(self._task.user_scenario)
        return TaskInfo(self.domain.name, solution=solution, answer=answer, verdicts=verdicts, user=user)

    @cached_property
    def prompt(self) -> Prompt:
        return self.domain.prompt(self._task)

    @cached_property
    def user_tools(self) -> Schemas:
        return self.domain.user_tools(self._task)

    @cached_property
    def user_system(self) -> Message:
        prompts = self.domain.prompts
        guidelines = prompts.guidelines_with_tools if self.user_tools else prompts.guidelines
        text = prompts.user.format(
            global_user_sim_guidelines_with_persona=guidelines, instructions=self._task.user_scenario
        )
        return {"role": "system", "content": text}

    @cached_property
    def start(self) -> Start:
        return self.domain.start(self._task)

    async def grade(
        self, calls: Sequence[ToolCall], lines: Sequence[Line], stop_reason: str, seed: int, model: HelperModel | None
    ) -> Grade:
        """As upstream, this grades what the writing calls do to a fresh world: some tools that read also write."""
        world = self.start(seed)
        changed = self.domain.watch(world)
        for call in calls:
            if world.writes(call.name):
                world.run(call)
        edits = list(changed())
        changes = _changes(edits)
        cut_off = stop_reason not in _GRADED_ENDINGS
        checks: list[CheckResult] = []
        with suppress(Exception) if cut_off else nullcontext():  # upstream gives it 0 without a look at its state
            checks += self._state_checks(world)
        checks += [*self._action_checks(calls), *self._speech_checks(lines)]
        expected: list[Change] | None = None
        found: list[Difference] = []
        if "DB" in self._basis:
            golden, expected = self._golden
            matches = _hashed(edits) == golden
            checks.insert(0, CheckResult("database", matches, "goal" if golden else "guardrail"))
            found = [] if matches else differences(expected, changes)
        if cut_off:
            checks.append(CheckResult("conversation ends", False, "goal", f"cut off by {stop_reason}"))
        elif self._assertions:
            checks += await judge.ask(model, self.domain.prompts, lines, self._assertions)
        passed = all(check.passed for check in checks)
        return Grade(float(passed), passed, checks, changes, expected, found)

    @cached_property
    def _golden(self) -> tuple[dict[tuple[str, str], str], list[Change]]:
        """What the task's own actions do. Some of them fail, and that is part of the expected state."""
        world = self.start(0)
        changed = self.domain.watch(world)
        for step in self._criteria.actions:
            world.run(ToolCall(step.name, deepcopy(step.arguments), step.requestor))
        edits = list(changed())
        return _hashed(edits), _changes(edits)

    def _counted(self, part: str, criteria: list[Any] | None) -> list[Any]:
        return criteria if criteria and part in self._basis else []

    def _state_checks(self, world: World) -> Iterator[CheckResult]:
        for assertion in self._counted("ENV_ASSERTION", self._criteria.env_assertions):
            holds = world.environment.run_env_assertion(assertion, raise_assertion_error=False)
            name = assertion.func_name if assertion.assert_value else f"not {assertion.func_name}"
            yield CheckResult(name, holds, "goal", "" if holds else str(assertion.arguments))

    def _action_checks(self, calls: Sequence[ToolCall]) -> Iterator[CheckResult]:
        for step in self._counted("ACTION", self._criteria.actions):
            made = any(map(step.compare_with_tool_call, calls))
            yield CheckResult(f"calls {step.name}", made, "goal", "" if made else str(step.arguments))

    def _speech_checks(self, lines: Sequence[Line]) -> Iterator[CheckResult]:
        for fact in self._counted("COMMUNICATE", self._criteria.communicate_info):
            spoken = (text.lower().replace(",", "") for role, text in lines if role == "assistant" and text)
            yield said(fact, any(fact.lower() in text for text in spoken))


def _hashed(edits: Iterable[Edit]) -> dict[tuple[str, str], str]:
    """Equal for two worlds of a task just when upstream's hashes of their databases are."""
    return {(table, key): as_hashed(after) for table, key, _, after in edits}


def _changes(edits: Iterable[Edit]) -> list[Change]:
    return [change for edit in edits for change in row_changes(*edit)]
