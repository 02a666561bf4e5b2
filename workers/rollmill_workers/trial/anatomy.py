"""Why a trial failed, in a few short labels, so that reports never have to read transcripts or grades."""

from rollmill_envs.grade import Grade, failed_checks

WRONG_UPDATE = "wrong_update"
UNREPAIRED_TOOL_ERROR = "unrepaired_tool_error"
UNFINISHED = "unfinished"
NO_STATE_CHANGE = "no_state_change"
FAILED_CHECK = "failed_check"
_MOST_FILES = 20

CUT_OFF = frozenset(
    {"max_steps", "context_overflow", "output_limit", "refusal", "bad_arguments", "tool_crash", "timeout"}
    | {"user_limit", "agent_limit", "agent_error", "no_user_llm", "too_many_errors"}
)
"""Stop reasons for which neither the agent nor the user called the work done."""


def anatomy(
    grade: Grade, stop_reason: str, last_text: str, error_tools: list[str]
) -> tuple[str | None, list[str], list[str]]:
    """A trial's one signature, its kinds of state difference, and each `table.field` or file that is wrong."""
    if grade.passed:
        return None, [], []
    kinds: set[str] = {difference.kind for difference in grade.differences}
    fields = {f"{d.table}.{d.field}" if d.field else d.table for d in grade.differences if not d.file}
    fields.update([*dict.fromkeys(f"{d.table}/{d.key}" for d in grade.differences if d.file)][:_MOST_FILES])
    return _signature(grade, kinds, stop_reason, last_text, error_tools), sorted(kinds), sorted(fields)


def _signature(grade: Grade, kinds: set[str], stop_reason: str, last_text: str, error_tools: list[str]) -> str:
    if kinds - {"missing_effect"}:
        return WRONG_UPDATE
    state_is_right = grade.expected is not None and not kinds
    if error_tools and not state_is_right:
        return UNREPAIRED_TOOL_ERROR
    # Any other stop reason means that a user heard the question and chose to leave.
    left_asking = stop_reason == "finished" and last_text.rstrip(" \t\r\n*_").endswith(("?", "？", "؟"))
    if stop_reason in CUT_OFF or left_asking:
        return UNFINISHED
    unmet = failed_checks(grade.checks)
    only_words = not kinds and unmet and all(check.on_words for check in unmet)
    if state_is_right or only_words or grade.changes is None:
        return FAILED_CHECK
    return WRONG_UPDATE if grade.changes else NO_STATE_CHANGE
