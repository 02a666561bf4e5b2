"""Small runs with transcripts and grades, for the viewer."""

import json

import msgspec

from rollmill_envs.grade import CheckResult, Grade
from rollmill_envs.state.diff import differences, row_changes
from rollmill_workers.rows import Step
from tests.support.synthetic_runs import error, row, stored_run

SCRIPT = """</title></style></script><script>window.ran = 1</script><img src=/x onerror="window.ran = 1">'$x$"""
ORDER = {"status": "paid", "items": [{"sku": "a", "count": 1}, {"sku": "b", "count": 1}]}


def calling(name, arguments, result, call_id="c"):
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call_id, "content": result},
    ]


def refund_trial(arm, task, repeat, passed, word="cancelled", **columns):
    """A failure sets the order's status to `word`, where `refunded` is right."""
    status = "refunded" if passed else word
    messages = [
        {"role": "system", "content": "You work at a help desk."},
        {"role": "user", "content": f'Refund my "café" order, number {task}.'},
        *calling("find_order", {"order": "o1"}, json.dumps(ORDER)),
        *calling("set_status", {"order": "o1", "status": status}, status),
        {"role": "assistant", "content": f"It is {status}."},
    ]
    expected, changes = (row_changes("orders", "o1", ORDER, ORDER | {"status": s}) for s in ("refunded", status))
    checks = [CheckResult("state", passed, "goal", status)]
    grade = Grade(float(passed), passed, checks, changes, expected, differences(expected, changes))
    evidence = {"messages": messages, "grade": grade, "timeline": [Step(2, 1.25, 1200, 34)]}
    columns = {"cost_usd": 0.001 * len(arm), "started_at": 1e9 + repeat, "duration_s": 2.0} | columns
    if not passed:
        columns |= {"failure": "wrong_update", "difference_fields": ["orders.status"]}
    return row(arm, task, repeat, passed, **columns, **{k: msgspec.json.encode(v) for k, v in evidence.items()})


def two_arms(path, weak="weak", word="cancelled", suite="shop"):
    """`strong` fails only task 11, once. `weak` fails all of task 7 and half of each other task."""
    rows = [
        refund_trial(arm, task, repeat, passed, word, suite=suite)
        for task in range(12)
        for repeat in range(4)
        for arm, passed in (("strong", (task, repeat) != (11, 0)), (weak, task != 7 and repeat < 2))
        if (arm, task, repeat) != (weak, 3, 0)
    ]
    errors = [error(weak, 3, 0, suite, error=f"{word} {n}", traceback=word, started_at=1e9 + n) for n in (1, 2)]
    return stored_run(path, rows, [*errors, error("strong", 0, 0, suite, started_at=1e9)])
