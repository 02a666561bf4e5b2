"""What `show`, the report and a regrade say of databases, files and programs."""

import pytest

from rollmill.cli.transcript import _changed_lines, trial_lines
from tests.orchestrator.cli.conftest import cli  # noqa: F401
from tests.orchestrator.runtime.test_before_paying import warnings_of
from tests.support import plain_program
from tests.support.counter import serving
from tests.support.disk import make_database
from tests.support.function_model import FunctionModel, rows, run, sweep_on, turn, write

SUITE = """
    from rollmill import Sqlite, Suite, Task, call

    def sql(db, statement: str):
        return db["shop"].execute(statement)

    task = Task("t", "Go.", solution=[call("sql", statement="UPDATE t SET v = 1 WHERE id = 1")], ignore=["shop.t.*.at"])
    suite = Suite("s", state={"shop": Sqlite("shop.db", now=NOW)}, tools=[sql], tasks=[task])
"""
TABLE = """
    CREATE TABLE t (id INTEGER PRIMARY KEY, v, at);
    WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 100) INSERT INTO t SELECT i, 0, 0 FROM n;
"""


def suite_in(folder, now):
    if not (folder / "shop.db").exists():
        make_database(folder / "shop.db", TABLE)
    return write(folder, suite=SUITE.replace("NOW", repr(now)))


def typing(*statements):
    return FunctionModel(lambda body: [("sql", {"statement": one}) for one in statements[turn(body) :][:1]] or "Done.")


def shown(row):
    return [text for text, _ in trial_lines(row, [])]


def test_a_trial_that_read_a_stopped_clock_is_regraded_unless_the_time_is_another(tmp_path, cli):  # noqa: F811
    with serving(typing("UPDATE t SET v = 1, at = CURRENT_TIMESTAMP WHERE id = 1 RETURNING at")) as model:
        (row,) = rows(run(sweep_on(model, suite_in(tmp_path, "2025-03-01")), tmp_path / "run"))
    assert row["passed"] and cli("regrade", tmp_path / "run", "--out", tmp_path / "same").code == 0
    suite_in(tmp_path, None)
    code, _, err = cli("regrade", tmp_path / "run", "--out", tmp_path / "other")
    assert code == 3 and "Sqlite(..., now=)" in err


def test_show_lists_the_first_rows_of_a_large_change(tmp_path):
    with serving(typing("UPDATE t SET v = 1")) as model:
        lines = shown(*rows(run(sweep_on(model, suite_in(tmp_path, None)), tmp_path / "run")))
    assert sum("shop.t[" in line for line in lines) == 40
    assert "  shop.t: and 80 more. The `grade` column has them." in lines


@pytest.mark.parametrize(
    ("before", "after", "lines"),
    [
        ("a\nb\n", "a\nc\n", ["@@ -1,2 +1,2 @@", " a", "-b", "+c"]),
        ("a\nb\n", "a\nb", ["@@ -1,2 +1,2 @@", " a", "-b", "+b (no newline at the end)"]),
        ("a\nb\n", "", ["@@ -1,2 +0,0 @@", "-a", "-b"]),
    ],
)
def test_a_files_lines_are_compared(before, after, lines):
    assert [line[2:] for line in _changed_lines(before, after).split("\n")] == lines


def test_a_program_with_a_tool_of_its_own_is_not_said_to_call_none(tmp_path):
    script = """
        import sys
        from plain_program import chat
        messages = [{"role": "user", "content": "Go."}]
        while (reply := chat(messages)).get("tool_calls"):
            messages += [reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "ok"}]
        print(reply["content"])
        sys.exit(int(sys.argv[1]))
    """
    write(tmp_path, agent=script)
    agent = {"env": {"PYTHONPATH": plain_program.__file__.rpartition("/")[0]}}
    commands = {status: ["{python}", "-S", str(tmp_path / "agent.py"), status] for status in ("0", "1")}
    with serving(FunctionModel(lambda body: "Done." if turn(body) else [("shell", {})])) as model:
        sweep = sweep_on(model, suite_in(tmp_path, None), agent=agent, matrix={"agent.command": commands})
        result = run(sweep, tmp_path / "run")
    assert "never called" not in warnings_of(result) and "The agent's program crashed in 1 trial" in warnings_of(result)
    assert all("0 calls reached the suite's tools" in shown(row)[-2] for row in rows(result) if not row["traceback"])
