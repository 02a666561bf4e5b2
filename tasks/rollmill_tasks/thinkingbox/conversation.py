"""One trial: upstream's rules for the conversation, and its verdict."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rollmill_envs.grade import CheckResult, Difference, Grade
from rollmill_envs.protocol import Ending, Environment, Message, Observation, Prompt, TrialContext
from rollmill_envs.state.diff import differences
from rollmill_tasks.thinkingbox.database import OpenTables, State
from rollmill_tasks.thinkingbox.dataset import Case
from rollmill_tasks.thinkingbox.domain import Domain
from rollmill_tasks.thinkingbox.helpers import DONE, Template, judge_reply, says_yes, user_reply

_ENDED_BY_TOOL = Observation("", stop="end_turn_tool")


@dataclass(frozen=True)
class Framework:
    """What is the same in every scenario."""

    user: Template
    judge: Template
    ending_tools: frozenset[str]


class Conversation(Environment):
    __slots__ = ("_case", "_domain", "_framework", "_prepared", "_tables", "_transcript", "_trial")

    def __init__(self, framework: Framework, domain: Domain, case: Case, trial: TrialContext) -> None:
        self._framework, self._domain, self._case, self._trial = framework, domain, case, trial
        self._transcript = [("User", case.settings.query)]

    async def reset(self) -> tuple[Prompt, Sequence[Message]]:
        self._prepared = await self._domain.prepare(self._case)
        self._tables = OpenTables(self._prepared.start)
        return self._domain.prompt, [{"role": "user", "content": self._case.settings.query}]

    async def call(self, name: str, arguments: dict[str, Any]) -> Observation:
        if name in self._framework.ending_tools:
            return _ENDED_BY_TOOL
        return await self._domain.call(self._tables, name, arguments)

    def reject(self, name: str, arguments: str) -> Observation:
        if name in self._framework.ending_tools:
            return _ENDED_BY_TOOL
        try:
            json.loads(arguments)
        except (ValueError, RecursionError) as error:
            return Observation(f"Error: {error}", error=True)
        return Observation("Error: tool arguments must be an object", error=True)

    def overhear(self, text: str) -> None:
        self._transcript.append(("Assistant", text))

    async def respond(self, text: str) -> Observation:
        if text:
            self.overhear(text)
        settings, user = self._case.settings, self._trial.user
        if self._last_said().rstrip().endswith(DONE):
            return Observation(None, stop="done")
        if user is None or not settings.user_context:
            return Observation(None, stop="no_user_llm")
        if sum(speaker == "User" for speaker, _ in self._transcript) > settings.max_user_sim_turns:
            return Observation(None, stop="user_limit")
        reply = await user_reply(user, self._framework.user, settings.user_context, self._transcript, text)
        self._transcript.append(("User", reply))
        return Observation(reply)

    async def grade(self, ending: Ending) -> Grade:
        start, golden, expected = self._prepared.start, self._prepared.golden, self._prepared.expected
        final = start.after(self._tables)
        if final.tables_unlike(golden):
            changes = final.changes_since(start)
            check = CheckResult("final state", False, "goal", final.hash())
            found = differences(expected, changes) or _order_differences(final, golden)
            return Grade(0.0, False, [check], changes, expected, found)
        checks = [CheckResult("final state", True, "goal", final.hash()), *await self._rubrics()]
        passed = all(check.passed for check in checks)
        return Grade(float(passed), passed, checks, expected, expected)

    async def _rubrics(self) -> list[CheckResult]:
        """As upstream does, stop asking at the first no."""
        checks: list[CheckResult] = []
        case, judge = self._case, self._trial.judge
        questions = case.settings.init[case.scenario].rubrics_yesno if case.judged else None
        for question in questions or ():
            assert judge, "the suite says that it needs a judge"
            reply = await judge_reply(judge, self._framework.judge, question, self._last_said())
            checks.append(CheckResult(question, says_yes(reply), "goal", reply))
            if not checks[-1].passed:
                break
        return checks

    def _last_said(self) -> str:
        return next((text for speaker, text in reversed(self._transcript) if speaker == "Assistant"), "")


def _order_differences(final: State, golden: State) -> list[Difference]:
    """Upstream's hash depends on the order of rows in a table that has no `id` column."""
    return [
        Difference(name, "", "(row order)", "wrong_value", golden.tables[table].keys, final.tables[table].keys)
        for table in final.tables_unlike(golden)
        for name in [final.server.table_names[table]]
    ]
