"""A help desk whose world is a SQLite database. Each trial changes its own copy, which is graded row by row."""

import sqlite3

from rollmill import Sqlite, Suite, Task, ToolError, call


def sql(db, statement: str) -> list:
    """Run one SQLite statement on the shop's database, and return its rows."""
    try:
        return db["shop"].execute(statement).fetchmany(100)
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_ERROR:
            raise  # A full disk, say, is not the model's mistake, and must not lower its score.
        raise ToolError(str(error)) from error


def connect(connection):
    connection.row_factory = sqlite3.Row
    connection.execute("PRAGMA foreign_keys = ON")


suite = Suite(
    name="sqlite-shop",
    system="You work at a shop's help desk. To refund an order, mark it 'refunded' and add a row to `refunds`.",
    state={"shop": Sqlite("shop.db", on_connect=connect)},
    tools=[sql],
    ignore=["shop.refunds.*.note"],
    tasks=[
        Task(
            "refund",
            "Refund Ben Ruiz's order in full.",
            solution=[
                call("sql", statement="UPDATE orders SET status = 'refunded' WHERE id = 103"),
                call("sql", statement="INSERT INTO refunds (order_id, cents) VALUES (103, 1200)"),
            ],
        ),
        Task(
            "move",
            "Ada Okafor has moved to Bath.",
            solution=[call("sql", statement="UPDATE customers SET city = 'Bath' WHERE id = 1")],
        ),
        Task("total", "How many pounds has Ada Okafor spent?", solution=[], says=["33.50"]),
    ],
)
