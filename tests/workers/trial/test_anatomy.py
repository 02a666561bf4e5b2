import pytest

from rollmill_envs.grade import Change, CheckResult, Difference, Grade, said
from rollmill_envs.grading.verdict import as_grade
from rollmill_workers.trial.anatomy import anatomy

REFUND = Change("orders", "o1", "status", "changed", "paid", "refunded")
MISSING = Difference("orders", "o1", "status", "missing_effect", "refunded", "paid")
EXTRA = Difference("notes", "n1", "", "extra_effect", None, {})
UNSAID, UNDONE = said(7, False), CheckResult("refunded", False, "goal")
IDLE = Grade(0, False, changes=[], expected=[REFUND], differences=[MISSING])
MEDDLED = Grade(0, False, changes=[REFUND], expected=[REFUND], differences=[MISSING, EXTRA, EXTRA])


@pytest.mark.parametrize(
    ("grade", "stop_reason", "last_text", "error_tools", "signature"),
    [
        (MEDDLED, "max_steps", "Which?", ["refund"], "wrong_update"),
        (IDLE, "max_steps", "Which?", ["refund"], "unrepaired_tool_error"),
        (IDLE, "max_steps", "", [], "unfinished"),
        (IDLE, "finished", "**Which order?**\n", [], "unfinished"),
        (IDLE, "user_stop", "Anything else?", [], "no_state_change"),
        (Grade(0, False, changes=[REFUND]), "finished", "Done.", [], "wrong_update"),
        (Grade(0, False, changes=[], expected=[]), "finished", "It is 7.", ["search"], "failed_check"),
        (Grade(0, False, [UNSAID], changes=[]), "finished", "It is 8.", [], "failed_check"),
        (Grade(0, False, [UNSAID], changes=[REFUND]), "finished", "It is 8.", [], "failed_check"),
        (Grade(0, False, [UNSAID, UNDONE], changes=[]), "finished", "It is 8.", [], "no_state_change"),
        (
            Grade(0, False, [UNSAID, *as_grade(Grade(0, False)).checks], changes=[]),
            "finished",
            "",
            [],
            "no_state_change",
        ),
        (Grade(0, False), "finished", "Done.", [], "failed_check"),
    ],
)
def test_the_first_rule_that_fits_gives_the_signature(grade, stop_reason, last_text, error_tools, signature):
    assert anatomy(grade, stop_reason, last_text, error_tools)[0] == signature


def test_each_kind_and_field_is_listed_once():
    assert anatomy(MEDDLED, "finished", "", [])[1:] == (["extra_effect", "missing_effect"], ["notes", "orders.status"])


def test_a_pass_has_no_labels():
    assert anatomy(Grade(1, True), "max_steps", "Which?", ["refund"]) == (None, [], [])


def test_a_failed_grade_keeps_its_checks_and_names_one_that_counts():
    ignored = CheckResult("style", False, "ignored")
    assert as_grade(Grade(0, False, iter([UNSAID, UNDONE]))).checks == [UNSAID, UNDONE]
    assert [check.name for check in as_grade(Grade(0, False, [ignored])).checks] == ["style", "grade"]


@pytest.mark.parametrize(("detail", "text"), [(None, ""), (3, "3")])
def test_a_failed_checks_detail_need_not_be_text(detail, text):
    assert as_grade(Grade(0, False, [CheckResult("n", 0, "goal", detail)])).checks == [
        CheckResult("n", False, "goal", text)
    ]
