"""A trial's verdict and the evidence for it. Stored as JSON in the `grade` column."""

from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct

LARGEST_METRIC = 1e100
"""The squares of larger ones could not be added up."""
MORE = "(more)"
"""The key of a change or a difference that stands for the rest of its table's."""
_SHOWN_CHARS = 300


class CheckResult(Struct, omit_defaults=True):
    name: str
    passed: bool
    kind: Literal["goal", "guardrail", "ignored"]
    """A goal must be brought about, a guardrail must not be broken, and an ignored check does not count."""
    detail: str = ""
    on_words: bool = False
    """It reads what was said, so its failure does not show that the state is wrong."""


class Change(Struct):
    """One field that differs between the start and the end. An added or removed row has the field ''."""

    table: str
    key: str
    field: str
    kind: Literal["added", "removed", "changed"]
    before: Any
    after: Any


class Difference(Struct, omit_defaults=True):
    """One field, or one whole row when `field` is '', in which the final state is not the expected one."""

    table: str
    key: str
    field: str
    kind: Literal["wrong_value", "extra_effect", "missing_effect"]
    expected: Any
    actual: Any
    file: bool = False
    """The table is a folder, and the key a path in it."""


class JudgeReply(Struct, omit_defaults=True):
    reply: str
    question: str = ""
    """Empty where the grader wrote the judge's messages itself."""


class Grade(Struct, omit_defaults=True):
    reward: float
    passed: bool
    checks: list[CheckResult] = []
    changes: list[Change] | None = None
    """What the trial did. None when the environment cannot tell."""
    expected: list[Change] | None = None
    """What the task's solution does. None when the task is not graded by a final state."""
    differences: list[Difference] = []
    judge: list[JudgeReply] = []
    """The replies that the grader was given. The trial fills this in."""
    metrics: dict[str, float] = {}
    """Further numbers to report, by name. They count for nothing in the reward."""


def said(phrase: object, passed: bool) -> CheckResult:
    return CheckResult(f"says {phrase}", passed, "goal", on_words=True)


def failed_checks(checks: Iterable[CheckResult]) -> list[CheckResult]:
    return [one for one in checks if not one.passed and one.kind != "ignored"]


def unmet(checks: Iterable[CheckResult]) -> str:
    """The failed checks, each with the end of its detail, which is where a command's output names the cause."""
    failed = ((one.name, " ".join(one.detail.split())) for one in failed_checks(checks))
    return "; ".join(
        f"{name}: {'...' * (len(detail) > _SHOWN_CHARS)}{detail[-_SHOWN_CHARS:]}" if detail else name
        for name, detail in failed
    )
