"""One trial as lines of text. Whatever a model or tool wrote is indented, so it cannot pass for a heading."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from textwrap import indent
from typing import Any

from rollmill.terminal import counted, plain
from rollmill.viewer.evidence.conversation import turns_of
from rollmill.viewer.evidence.diffs import diff_lines
from rollmill.viewer.evidence.texts import grade_of
from rollmill.viewer.evidence.turns import SIDE_CALL, Turn
from rollmill_envs.grade import MORE, Change, CheckResult, Difference, Grade

Line = tuple[str, str | None]
"""Text that is safe to print, and its colour."""

_ROLE_COLOURS = {"system": "blue", "user": "cyan", "assistant": "magenta", "tool": "yellow"}
_MOST_LISTED = 20
"""Changes or differences of one table."""


def trial_lines(row: Mapping[str, Any] | None, errors: Sequence[Mapping[str, Any]]) -> Iterator[Line]:
    """A scored trial, or else its last attempt, and then each attempt that ended in an error."""
    shown = row or errors[-1]
    yield _heading(f"Trial {shown['trial_id']}{' (simulated)' * bool(shown['simulated'])}")
    yield from _body(f"suite {shown['suite']}, task {shown['task_id']}, arm {shown['arm']}, repeat {shown['repeat']}")
    turns = turns_of(shown)
    if shown["traceback"] and turns and turns[-1].role == SIDE_CALL:  # the agent may have crashed on its reply
        turns[-1].role, turns[-1].request = "last reply, never acted on", []
    for turn in turns:
        if turn.role != SIDE_CALL:
            yield from _turn(turn)
    if left_out := sum(turn.role == SIDE_CALL for turn in turns):
        yield _heading(f"Left out: {counted(left_out, 'side call')}. `rollmill view` shows all.", gap=True)
    if row and row.get("output"):
        yield _heading("The program's output", gap=True)
        yield from _body(row["output"])
    if row and row["traceback"]:
        yield _heading("Traceback", "red", gap=True)
        yield from _body(row["traceback"])
    if row and (grade := grade_of(row)):
        yield from _verdict(row, grade)
    for number, error in enumerate(errors, 1):
        yield _heading(f"Attempt {number} ended in an error: {error['kind']}", "red", gap=True)
        yield from _body(f"{error['error']}\n{error['traceback'] or ''}")
    if not row:
        yield _heading("Not scored. `rollmill resume` tries it again.", gap=True)


def _heading(text: str, colour: str = "reset", *, gap: bool = False) -> Line:
    return "\n" * gap + plain(text).replace("\n", " "), colour


def _body(text: str) -> Iterator[Line]:
    for line in plain(text).rstrip().split("\n"):
        yield f"  {line}".rstrip(), None


def _turn(turn: Turn, remark: str = "") -> Iterator[Line]:
    for sent in turn.request:
        yield from _turn(sent, ", sent only to the model")
    for call in turn.user_calls:
        yield _heading("user's own tool, unseen by the agent", _ROLE_COLOURS["user"], gap=True)
        yield from _body(f"-> {call.name}({call.arguments})\n{call.result}")
    said = [turn.reasoning and f"(reasoning) {turn.reasoning}", turn.text, *_images(turn.images)]
    said += [f"-> {call.name}({call.arguments})" for call in turn.calls]
    if any(said) or not turn.user_calls:
        yield from _message(turn.role, turn.role + remark, said)
    for call in turn.calls:
        if call.result is not None:
            yield from _message("tool", f"tool {call.name}", [call.result, *_images(call.images)])


def _message(role: str, heading: str, parts: Sequence[str]) -> Iterator[Line]:
    yield _heading(heading, _ROLE_COLOURS.get(role, "reset"), gap=True)
    for part in filter(None, parts):
        yield from _body(part)


def _images(names: Sequence[str]) -> list[str]:
    return [f"(image) {name}" for name in names]


def _verdict(row: Mapping[str, Any], grade: Grade) -> Iterator[Line]:
    sections = {
        "Checks": [*map(_check, grade.checks)],
        "Metrics": [f"{name}: {value:g}" for name, value in (row.get("metrics") or {}).items()],
        "Judge": [f"{said.question or 'Reply:'}\n{indent(said.reply, '  ')}" for said in grade.judge],
        "Changes to the state": [] if grade.changes is None else [*_some(_change, grade.changes)] or ["none"],
        "Differences from the expected state": [*_some(_difference, grade.differences)],
    }
    for title, lines in sections.items():
        if lines:
            yield _heading(title, gap=True)
            yield from _body("\n".join(lines))
    verdict = "Passed" if row["passed"] else f"Failed{': ' * bool(row['failure'])}{row['failure'] or ''}"
    yield _heading(verdict, "green" if row["passed"] else "red", gap=True)
    facts = {
        "reward": "reward {:g}",
        "stop_reason": "ended by {}",
        "steps": "{} steps",
        "tool_calls": "{} tool calls",
        "tool_errors": "{} tool errors",
    }
    if sum(len(message.get("tool_calls") or ()) for message in json.loads(row["messages"])) > (row["tool_calls"] or 0):
        facts["tool_calls"] = "{} calls reached the suite's tools"
    costs = {
        "model": "model {}",
        "input_tokens": "{:,} tokens in",
        "output_tokens": "{:,} out",
        "cost_usd": "${:.4f}",
        "duration_s": "{:.2f} s",
    }
    for forms in (facts, costs):
        yield from _body(", ".join(form.format(row[name]) for name, form in forms.items() if row[name] is not None))


def _some(describe: Callable[[Any], str], items: Sequence[Change] | Sequence[Difference]) -> Iterator[str]:
    counts: Counter[str] = Counter()
    for item in items:
        counts[item.table] += item.key != MORE
        if counts[item.table] <= _MOST_LISTED:
            yield describe(item)
    cut = {item.table for item in items if item.key == MORE}
    for table, count in counts.items():
        if count > _MOST_LISTED:
            more = f"{'over ' * (table in cut)}{count - _MOST_LISTED:,} more"
            yield f"{table}: and {more}. The `grade` column has {'some of ' * (table in cut)}them."


def _check(check: CheckResult) -> str:
    detail = f": {check.detail}" if check.detail else ""
    return f"{'pass' if check.passed else 'FAIL'}  {check.name} ({check.kind}){detail}"


def _where(item: Change | Difference) -> str:
    return f"{item.table}[{item.key}]{'.' * bool(item.field)}{item.field}"


def _change(change: Change) -> str:
    if change.key == MORE:
        return f"{change.table}: and more"
    if change.kind == "changed":
        if lines := _changed_lines(change.before, change.after):
            return f"{_where(change)}:\n{lines}"
        return f"{_where(change)}: {_json(change.before)} -> {_json(change.after)}"
    return f"{_where(change)} {change.kind}: {_json(change.after if change.kind == 'added' else change.before)}"


def _difference(difference: Difference) -> str:
    if difference.key == MORE:
        return f"{difference.table}: and more"
    if lines := _changed_lines(difference.expected, difference.actual):
        return f"{_where(difference)}: - expected, + found ({difference.kind.replace('_', ' ')})\n{lines}"
    values = f"expected {_json(difference.expected)}, found {_json(difference.actual)}"
    return f"{_where(difference)}: {values} ({difference.kind.replace('_', ' ')})"


def _changed_lines(before: Any, after: Any) -> str:
    """For texts of several lines, such as a file's."""
    if not (isinstance(before, str) and isinstance(after, str) and "\n" in before.rstrip() + after.rstrip()):
        return ""
    old, new = (text.removesuffix("\n").split("\n") if text else [] for text in (before, after))
    if old and new and before.endswith("\n") != after.endswith("\n"):
        (new if before.endswith("\n") else old)[-1] += " (no newline at the end)"
    return indent("\n".join(diff_lines(old, new)), "  ")


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
