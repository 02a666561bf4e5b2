"""All that a trial's page shows of what users, models, tools and graders wrote. A search reads this."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec

from rollmill.terminal import plain
from rollmill.viewer.evidence.conversation import turns_of
from rollmill.viewer.evidence.state import compare
from rollmill_envs.grade import Grade
from rollmill_envs.state.values import MISSING

SEARCHED = (
    *("task_id", "messages", "user_calls", "record", "grade", "user_instructions", "output", "error", "traceback"),
    *("stop_reason", "metadata"),
)
"""The columns from which it comes."""


def grade_of(row: Mapping[str, Any]) -> Grade | None:
    if "passed" not in row:
        return None
    return msgspec.convert({"reward": row["reward"], "passed": row["passed"]} | json.loads(row["grade"] or "{}"), Grade)


def as_json(value: Any) -> str:
    """With numbers spelled as they are stored."""
    try:
        return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()
    except (ValueError, RecursionError):  # half a surrogate pair
        return json.dumps(value, ensure_ascii=False)


def shown_text(row: Mapping[str, Any]) -> tuple[str, int]:
    """The text, and where its prompts end, which many trials share. No phrase spans a NUL."""
    turns = turns_of(row)
    count = next((at for at, turn in enumerate(turns) if turn.role != "system"), len(turns))
    prompts = _joined([row.get("user_instructions"), *(turn.text for turn in turns[:count])])
    conversation = _joined(text for turn in turns[count:] for text in turn.texts())
    labels = [row["task_id"], row.get("stop_reason"), *dict(row.get("metadata") or ()).values()]
    others = map(_joined, [[row.get("output")], *_verdict(grade_of(row)), *([label] for label in labels)])
    return "\0".join([f"{prompts}\n{conversation}", failure_text(row), *others]), len(prompts)


def failure_text(row: Mapping[str, Any]) -> str:
    """All that is shown of an attempt that another has followed."""
    return _joined([row.get("error"), row["traceback"]])


def _verdict(grade: Grade | None) -> Iterator[Iterable[str]]:
    if grade:
        checks = sorted(grade.checks, key=lambda check: check.passed)
        yield (text for check in checks for text in (check.name, check.detail))
        yield (text for said in grade.judge for text in (said.question, said.reply))
        yield _state(grade)
        # As the overview and the list of trials name them.
        yield from ([one.kind.replace("_", " ")] for one in grade.differences)
        yield from ([f"{one.table}.{one.field}"] for one in grade.differences if one.field)


def _state(grade: Grade) -> Iterator[str]:
    graded, row = grade.expected is not None or bool(grade.differences), None
    for value in compare(grade):
        if row != (row := (value.table, value.key)):
            yield from row
        sides = (value.before, value.expected, value.actual) if graded else (value.before, value.actual)
        yield value.path
        if value.has_lines:
            for side in value.sides_to_diff(graded):
                yield from (line for sign, line in value.changed_lines(side) if sign != "@")
        yield from (side if value.has_lines else as_json(side) for side in sides if side is not MISSING)


def _joined(texts: Iterable[str | None]) -> str:
    return plain("\n".join(filter(None, texts)))
