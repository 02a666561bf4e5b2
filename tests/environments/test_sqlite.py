import asyncio
import random
import shutil
import sqlite3
from collections import Counter
from contextlib import closing, suppress

import psutil
import pytest
from ray import cloudpickle

from rollmill import InfrastructureError, InputError, Sqlite, Suite, Task, call, check
from rollmill_envs.disk import sqlite
from rollmill_envs.errors import FailedSolution
from rollmill_envs.grading import leeway
from tests.support.disk import everything_in, make_database, python, sql, where
from tests.support.episodes import play

pytestmark = pytest.mark.usefixtures("scratch_home")

SHOP = """
CREATE TABLE orders (id INTEGER PRIMARY KEY AUTOINCREMENT, status TEXT COLLATE NOCASE, data);
CREATE TABLE "line items" (o REFERENCES orders DEFERRABLE INITIALLY DEFERRED, sku TEXT, n, PRIMARY KEY (o, sku))
    WITHOUT ROWID;
CREATE TABLE log (rowid, what);
CREATE TABLE tags (name TEXT PRIMARY KEY COLLATE NOCASE, n, twice AS (n * 2));
CREATE VIEW paid AS SELECT * FROM orders WHERE status = 'paid';
CREATE TRIGGER orders AFTER DELETE ON orders BEGIN INSERT INTO log VALUES (0, 'deleted'); END;
CREATE VIRTUAL TABLE notes USING fts5(body);
CREATE VIRTUAL TABLE statuses USING fts5(status, content='orders', content_rowid='id');
INSERT INTO orders VALUES (1, 'paid', x'00ff'), (2, 'paid', 1), (3, 'new', NULL);
INSERT INTO "line items" VALUES (1, 'a', 1), (1, 'b', 2);
INSERT INTO log VALUES (0, 'a'), (0, 'a'), (0, 'b');
INSERT INTO tags VALUES ('red', 1), (NULL, 1), (NULL, 2);
INSERT INTO notes VALUES ('first note');
"""


@pytest.fixture
def shop(tmp_path):
    return make_database(tmp_path / "shop.db", SHOP)


def steps(*statements):
    return [call("sql", statement=statement) for statement in statements]


def suite_on(path, solution=(), on_connect=None, **task):
    tasks = [Task("t", "Go.", solution=None if solution is None else steps(*solution), **task)]
    return Suite("s", state={"shop": Sqlite(path, on_connect=on_connect)}, tools=[sql, python], tasks=tasks)


@pytest.mark.parametrize(
    ("statement", "changes"),
    [
        ("SELECT * FROM paid", []),
        ("UPDATE orders SET status = status", []),
        ("VACUUM", []),
        ("ANALYZE", []),
        ("INSERT INTO notes(notes) VALUES ('optimize')", []),
        ("UPDATE orders SET status = 'PAID' WHERE id = 1", [("shop.orders", "1", "status", "changed")]),
        ("UPDATE orders SET data = '1' WHERE id = 2", [("shop.orders", "2", "data", "changed")]),
        ("UPDATE orders SET data = CAST(x'ff' AS TEXT) WHERE id = 3", [("shop.orders", "3", "data", "changed")]),
        ("UPDATE \"line items\" SET n = 5 WHERE sku = 'b'", [("shop.line items", "1,b", "n", "changed")]),
        ("DELETE FROM orders WHERE id = 3", [("shop.log", "4", "", "added"), ("shop.orders", "3", "", "removed")]),
        ("DELETE FROM log WHERE _rowid_ = 1", [("shop.log", "1", "", "removed")]),
        ("UPDATE tags SET n = 3 WHERE n = 2", [("shop.tags", "None,rowid 3", "n", "changed")]),
        ("INSERT INTO notes VALUES ('second')", [("shop.notes", "2", "", "added")]),
        ("DROP VIEW paid", [("shop.sqlite_schema", "paid", "", "removed")]),
        ("DROP TRIGGER orders", [("shop.sqlite_schema", "orders,trigger", "", "removed")]),
        ("PRAGMA user_version = 2", [("shop.sqlite_schema", "PRAGMA user_version", "value", "changed")]),
    ],
)
async def test_changes_are_listed_by_row(shop, statement, changes):
    seen, grade = await play(suite_on(shop), steps(statement))
    assert not seen[0].error
    assert (where(grade.changes), grade.passed, len(grade.differences)) == (changes, not changes, len(changes))


async def test_blobs_are_shown_briefly_and_compared_whole(shop):
    suite = suite_on(shop, ["UPDATE orders SET data = zeroblob(100000) WHERE id = 1"])
    _, grade = await play(suite, steps("UPDATE orders SET data = zeroblob(100001) WHERE id = 1"))
    assert not grade.passed
    assert (grade.changes[0].before, grade.changes[0].after[:16]) == ("x'00ff'", "(100,001 bytes, ")


STATEMENTS = [
    "UPDATE orders SET status = 'new' WHERE id = 1", "UPDATE orders SET status = 'paid'",
    "DELETE FROM orders WHERE id = 2", "INSERT OR IGNORE INTO orders VALUES (2, 'paid', 1)",
    "INSERT INTO log VALUES (0, 'a')", "INSERT INTO log VALUES (0, 'b')", "DELETE FROM log WHERE what = 'b'",
    "DELETE FROM log WHERE _rowid_ = 1", "DELETE FROM log WHERE _rowid_ = 2", "UPDATE log SET what = 'a'", "VACUUM",
    "UPDATE log SET _rowid_ = -_rowid_", "UPDATE log SET what = 'b' WHERE _rowid_ = 1",
]  # fmt: skip


async def test_verdicts_are_those_of_comparing_whole_databases(shop, tmp_path):
    def after(statements):
        with closing(sqlite3.connect(shutil.copy(shop, tmp_path / "plain.db"), isolation_level=None)) as plain:
            plain.executescript(";".join(["PRAGMA synchronous = OFF", *statements]))
            return [Counter(plain.execute(f"SELECT * FROM {table}")) for table in ("orders", "log")]

    rng, verdicts = random.Random(0), Counter()
    for _ in range(40):
        solution = rng.choices(STATEMENTS, k=4)
        done = rng.sample(solution, 4) + rng.choices(STATEMENTS, k=rng.randrange(2))
        with suppress(FailedSolution):
            seen, grade = await play(suite_on(shop, solution), steps(*done))
            assert grade.passed == (after(solution) == after(s for s, o in zip(done, seen, strict=True) if not o.error))
            verdicts[grade.passed] += 1
    assert min(verdicts[True], verdicts[False]) > 3


@pytest.mark.parametrize(
    ("options", "passed"),
    [
        ({}, False),
        ({"ignore": ["shop.orders.*.data"]}, False),
        ({"unordered": ["shop.orders"], "ignore": ["shop.orders.*.id"]}, False),
        ({"unordered": ["shop.orders"], "ignore": ["shop.orders.*.id", "shop.*.*.data"]}, True),
        ({"ignore": ["shop.orders"]}, True),
        ({"ignore": ["shop.log"]}, False),
        ({"ignore": ["shop"]}, True),
    ],
)
async def test_ignore_and_unordered_reach_into_tables(shop, options, passed):
    add = "INSERT INTO orders (status, data) VALUES ('{}', {})".format
    _, grade = await play(suite_on(shop, [add("a", 1), add("b", 1)], **options), steps(add("b", 2), add("a", 2)))
    assert grade.passed == passed


async def test_a_schema_is_compared_whatever_its_spelling(shop):
    suite = suite_on(shop, ["ALTER TABLE orders ADD note TEXT DEFAULT 'x'", "CREATE INDEX i ON orders(status)"])
    index = 'create index "i"\n on orders ( status ) -- quick'
    assert (await play(suite, steps("alter table orders add column note text default 'x'", index)))[1].passed
    assert not (await play(suite, steps("alter table orders add column note text default 'X'", index)))[1].passed


async def test_writes_count_however_a_tool_leaves_the_connection(shop):
    write = "shop.execute('INSERT INTO log VALUES (1, 1)')"
    endings = ["", "shop.close()", "shop.commit(); shop.execute('BEGIN')", "raise ValueError", "shop.rollback()"]
    _, grade = await play(suite_on(shop), [call("python", code=f"{write}\n{ending}") for ending in endings])
    assert [change.key for change in grade.changes] == ["4", "5", "6", "7"]


WIPE, NOTE = "DELETE FROM tags", "INSERT INTO log VALUES (1, 1)"


@pytest.mark.parametrize("isolation_level", ["", "IMMEDIATE", None])
@pytest.mark.parametrize(
    "statements",
    [
        ["BEGIN", WIPE, "SELECT * FROM tags", "ROLLBACK", NOTE],
        [NOTE, "-- try; see\nbegin immediate transaction;", WIPE, "rollback", "BEGIN", WIPE, "ROLLBACK"],
        ["SAVEPOINT a", NOTE, "SAVEPOINT b", WIPE, "ROLLBACK TO b", "RELEASE a", "VACUUM"],
        ["BEGIN", NOTE, "COMMIT", "BEGIN", WIPE, "ROLLBACK"],
        ["BEGIN", NOTE],
    ],
)
async def test_the_models_transaction_spans_calls(shop, statements, isolation_level):
    suite = suite_on(shop, [NOTE], lambda connection: setattr(connection, "isolation_level", isolation_level))
    seen, grade = await play(suite, steps(*statements))
    assert grade.passed and not any(one.error for one in seen)


async def test_a_tools_own_transaction_ends_with_its_call_unless_it_is_all_that_the_tool_does(shop):
    def begin(db):
        db["shop"].execute("BEGIN")

    def several(db, script: str):
        cursor = db["shop"].cursor()
        for statement in script.split(";"):
            cursor.execute(statement)

    def note(db, really: bool):
        db["shop"].execute("BEGIN")
        if really:
            db["shop"].execute(NOTE)

    calls = [call("note", really=False), call("note", really=True), call("begin"), *steps(WIPE, "ROLLBACK")]
    calls += [call("several", script=f"BEGIN; {WIPE}"), *steps("ROLLBACK")]
    seen, grade = await play(suite_on(shop, [NOTE], tools=[sql, begin, several, note]), calls)
    assert grade.passed and not any(one.error for one in seen)


async def test_a_transaction_that_is_left_open_and_breaks_a_constraint_is_undone(shop):
    suite = suite_on(shop, on_connect=lambda connection: connection.execute("PRAGMA foreign_keys = ON"))
    _, grade = await play(suite, steps("BEGIN", "INSERT INTO \"line items\" VALUES (9, 'z', 1)"))
    assert grade.changes == []


async def test_a_stopped_clock_is_read_by_defaults_triggers_queries_and_graders(tmp_path):
    script = """
        CREATE TABLE t (id INTEGER PRIMARY KEY, made DEFAULT CURRENT_TIMESTAMP, seen);
        CREATE INDEX by_day ON t (date(made));
        CREATE TRIGGER s AFTER INSERT ON t BEGIN UPDATE t SET seen = strftime('%H:%M:%f', 'now'); END;
    """
    path, insert = make_database(tmp_path / "t.db", script), "INSERT INTO t (id) VALUES (1)"
    today = [lambda db: sql(db, "SELECT date(made) = CURRENT_DATE FROM t").fetchone() == (1,)]
    task = Task("t", "Go.", solution=steps(insert), checks=today)
    suite = Suite("s", state={"shop": Sqlite(path, now="2025-03-01T10:00:00.25+01:00")}, tools=[sql], tasks=[task])
    query = "SELECT *, date('NOW', '-1 day'), time(), strftime('%Y'), date('2001-01-31', '+1 day'), date(NULL) FROM t"
    seen, grade = await play(suite, steps(insert, query))
    assert seen[1].text == '[[1,"2025-03-01 09:00:00","09:00:00.250","2025-02-28","09:00:00","2025","2001-02-01",null]]'
    assert grade.passed
    with pytest.raises(InputError, match="now must be a date"):
        Sqlite(path, now="noon")


async def test_one_connection_serves_a_trial_and_a_deferred_constraint_undoes_its_call(shop):
    def connect(connection):
        connection.execute("PRAGMA foreign_keys = ON")
        connection.row_factory = sqlite3.Row

    seen, grade = await play(
        suite_on(shop, on_connect=connect),
        steps("CREATE TEMP TABLE t AS SELECT 7 n", "INSERT INTO \"line items\" VALUES (9, 'z', 1)", "SELECT * FROM t"),
    )
    assert [one.text for one in seen] == ["[]", "Error: FOREIGN KEY constraint failed", '[{"n":7}]']
    assert grade.passed


async def test_sql_reaches_no_other_file(shop, tmp_path):
    before = everything_in(tmp_path)
    statements = [f"ATTACH '{shop}' AS o", f"ATTACH '{shop}' || '' AS o", f"VACUUM INTO '{tmp_path}/x'"]
    seen, _ = await play(suite_on(shop), steps(*statements, "PRAGMA Writable_Schema = ON", "PRAGMA max_page_count = 1"))
    assert all(one.error for one in seen)
    assert everything_in(tmp_path) == before


COUNT = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT {}) SELECT count(*) FROM n".format


async def test_an_endless_query_is_the_models_doing(shop, monkeypatch):
    async def ask(db, statement: str):
        return sql(db, statement)

    monkeypatch.setattr(sqlite, "_STEPS_BETWEEN_CHECKS", 100)
    monkeypatch.setattr(sqlite, "_MOST_STEPS", 50_000)
    suite = suite_on(shop, tools=[sql, ask], checks=[lambda db: sql(db, COUNT(50_000)).fetchone() == (50_000,)])
    seen, grade = await play(suite, [*steps(COUNT(-1)), call("ask", statement=COUNT(-1)), *steps(COUNT(1000)) * 5])
    assert [one.text for one in seen] == ["Error: the query took too long, and was stopped."] * 2 + ["[[1000]]"] * 5
    assert grade.passed


async def test_a_solution_that_ends_differently_each_time_fails_no_trial(shop):
    add = "INSERT INTO orders VALUES (4, '{}', hex(randomblob(16)))".format
    suite = suite_on(shop, [add("new")])
    for calls in (steps(add("new")), []):
        with pytest.raises(FailedSolution, match=r"each time, in shop\.orders\.4\.data, "):
            await play(suite, calls)
    suite = suite_on(shop, [add("new")], ignore=["shop.orders.*.data"])
    assert [(await play(suite, steps(add(status))))[1].passed for status in ("old", "new")] == [False, True]


async def test_a_full_text_table_that_keeps_no_text_is_compared_by_its_words(tmp_path):
    path = make_database(tmp_path / "words.db", "CREATE VIRTUAL TABLE f USING fts5(body, content='')")
    add = "INSERT INTO f (rowid, body) VALUES ({}, '{}')".format
    suite = suite_on(path, [add(1, "red fox"), add(2, "hen")])
    assert (await play(suite, steps(add(2, "hen"), add(1, "red fox"))))[1].passed
    assert not (await play(suite, steps(add(1, "red cat"), add(2, "hen"))))[1].passed


async def test_a_query_past_the_block_timeout_is_an_error_of_its_own_trial(shop):
    async def connect(db):  # Under no time limit.
        db["shop"]

    with pytest.raises(InfrastructureError, match="block_timeout"):
        await play(suite_on(shop, tools=[connect, sql]), [call("connect"), *steps(COUNT(-1))], block_timeout=0.05)
    assert (await play(suite_on(shop), steps("SELECT 1")))[1].passed


@pytest.mark.parametrize("is_open", [True, False])
async def test_a_database_in_wal_mode_is_read_whole_and_left_alone(shop, tmp_path, is_open):
    with closing(sqlite3.connect(shop)) as owner:
        owner.executescript("PRAGMA journal_mode = WAL; UPDATE orders SET status = 'late' WHERE id = 3")
        if not is_open:
            owner.close()
        before = everything_in(tmp_path)
        seen, grade = await play(suite_on(shop), steps("UPDATE orders SET status = status || '!' RETURNING status"))
        assert seen[0].text == '[["paid!"],["paid!"],["late!"]]'
        assert grade.changes[2].before == "late"
        assert everything_in(tmp_path) == before


async def test_graders_have_copies_of_their_own(shop):
    def count(db):
        return db["shop"].execute("SELECT count(*) FROM orders").fetchone()[0]

    def wipes(db, before):
        db["shop"].executescript("DELETE FROM orders")
        return count(before) == 3 and db.changed_rows()[0][:2] == ("shop.orders", 4)

    async def sees_the_trial(db):
        return count(db) == 4

    suite = suite_on(shop, None, checks=[check("wipes", wipes, guardrail=False), sees_the_trial])
    assert (await play(suite, steps("INSERT INTO orders (status) VALUES ('new')")))[1].reward == 1


async def test_a_missing_table_fails_a_check_only_where_the_schema_is_in_play(shop):
    checks = [lambda db: db["shop"].execute("SELECT count(*) FROM made").fetchone() == (0,)]
    suite = suite_on(shop, ["CREATE TABLE made (a)"], checks=checks)
    assert (await play(suite, steps("CREATE TABLE made (a)")))[1].passed
    assert (await play(suite))[1].checks[1].detail == "There is no such table: made."
    with pytest.raises(sqlite3.OperationalError):
        await play(suite_on(shop, None, checks=checks))


async def test_a_change_to_very_many_rows_is_graded_but_not_stored_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(leeway, "_SPARE_ROWS", 1100)
    rows = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 1300) SELECT i, 0, 0 FROM n"
    path = make_database(tmp_path / "big.db", f"CREATE TABLE t (id INTEGER PRIMARY KEY, a, b); INSERT INTO t {rows}")
    counted = [check("all", lambda db: len(db.changed_rows()) == 1300, guardrail=False)]
    _, grade = await play(suite_on(path, checks=counted), steps("DELETE FROM t"))
    assert [one.passed for one in grade.checks] == [False, True]
    assert [(len(part), part[-1].key) for part in (grade.changes, grade.differences)] == [(1001, "(more)")] * 2
    _, grade = await play(suite_on(path, ignore=["shop.t.*.a"]), steps("UPDATE t SET a = 1, b = (id = 1300)"))
    assert where(grade.differences) == [("shop.t", "1300", "b", "extra_effect")]


async def test_a_task_may_have_a_database_of_its_own(shop, tmp_path):
    own = make_database(tmp_path / "own.db", "CREATE TABLE orders (id); INSERT INTO orders VALUES (7)")
    seen, _ = await play(suite_on(shop, state={"shop": Sqlite(own)}), steps("SELECT * FROM orders"))
    assert seen[0].text == "[[7]]"
    with pytest.raises(InputError, match="cannot be merged into a Sqlite"):
        suite_on(shop, state={"shop": {"orders": {}}})


async def test_identity_follows_the_rows_and_not_the_file(shop, tmp_path):
    suite = suite_on(shop, ["UPDATE orders SET data = (SELECT count(*) FROM log)"])
    first = suite.identity()
    other = make_database(tmp_path / "other.sqlite", f"PRAGMA page_size = 1024; PRAGMA journal_mode = WAL; {SHOP}")
    assert suite_on(other).identity() == first
    make_database(shop, "VACUUM")
    sent = cloudpickle.loads(cloudpickle.dumps(suite))
    assert (await play(suite, steps("UPDATE orders SET data = 3")))[1].passed
    make_database(shop, "INSERT INTO log VALUES (1, zeroblob(9000))")
    with pytest.raises(InfrastructureError, match="was changed while trials"):
        await play(suite, steps("SELECT 1"))
    assert suite.identity() != first
    assert (await play(suite, steps("UPDATE orders SET data = 4")))[1].passed
    with pytest.raises(InfrastructureError, match="was changed while trials"):
        await play(sent, steps("SELECT 1"))


async def test_trials_leave_no_descriptor_open(shop):
    def fails(db):
        db["shop"]
        raise ConnectionError

    suite = Suite("s", state={"shop": Sqlite(shop)}, tools=[fails], tasks=[Task("t", "Go.", solution=[])])
    await asyncio.gather(*(play(suite, [call("fails")]) for _ in range(5)), return_exceptions=True)
    assert not [file for file in psutil.Process().open_files() if "rollmill-scratch" in file.path]


def test_bad_input_is_refused_with_its_cause(shop, tmp_path):
    with pytest.raises(InputError, match=r"There is no database .*shop\.db"):
        Sqlite(tmp_path / "shops.db")
    (tmp_path / "text.db").write_text("not a database, but long enough to be taken for one" * 20)
    with pytest.raises(InputError, match="file is not a database"):
        suite_on(tmp_path / "text.db").identity()
    with pytest.raises(InputError, match="a name of its own"):
        Suite("s", state={"all": {"shop": Sqlite(shop)}}, tasks=[Task("t", "Go.", solution=[])])
