"""Upstream's judge of assertions about a conversation."""

import json
import re
from collections.abc import Sequence
from functools import partial

from pydantic import BaseModel, Field

from rollmill_envs.errors import InfrastructureError, UnusableReply
from rollmill_envs.grade import CheckResult
from rollmill_envs.protocol import HelperModel, read_reply
from rollmill_tasks.tau2_bench.upstream import Prompts

Line = tuple[str, str | None]
"""The role and the text of a message of either side's, or of a tool's."""

_FENCE = re.compile(r"\s*```(?:json)?(.*)```\s*", re.DOTALL)


class _Result(BaseModel):
    assertion: str = Field(alias="expectedOutcome")
    met: bool = Field(alias="metExpectation")
    reasoning: str


class _Verdict(BaseModel):
    results: list[_Result]


async def ask(
    model: HelperModel | None, prompts: Prompts, lines: Sequence[Line], assertions: list[str]
) -> list[CheckResult]:
    if model is None:
        raise InfrastructureError("The task has assertions for a judge. Set `judge: {model: ...}` in the sweep.")
    conversation = "\n".join(f"{role}: {text}" for role, text in lines)
    question = prompts.judge.format(trajectory_str=conversation, nl_assertions=assertions)
    messages = [{"role": "system", "content": prompts.judge_system}, {"role": "user", "content": question}]
    return await read_reply(model, messages, partial(read_verdict, len(assertions)), "\n".join(assertions))


def read_verdict(count: int, reply: str) -> list[CheckResult]:
    """Of `count` assertions. Upstream would pass those that the judge leaves out."""
    fenced = _FENCE.fullmatch(reply)
    try:
        results = _Verdict.model_validate(json.loads(fenced[1] if fenced else reply)).results
    except (ValueError, RecursionError):
        raise UnusableReply(
            f"The judge's reply is not the JSON that it was asked for: {reply[:200]!r}", reply
        ) from None
    if len(results) < count and all(result.met for result in results):
        raise UnusableReply(f"The judge ruled on {len(results)} of {count} assertions.", reply)
    return [CheckResult(result.assertion, result.met, "goal", result.reasoning) for result in results]


def verdicts(assertions: Sequence[str]) -> tuple[str, str]:
    """A reply that finds all of them met, and one that finds none."""

    def reply(met: bool) -> str:
        results = [{"expectedOutcome": text, "reasoning": "Simulated.", "metExpectation": met} for text in assertions]
        return json.dumps({"results": results})

    return reply(True), reply(False)
