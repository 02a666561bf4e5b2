"""A help desk whose world is a SQLite database. Each trial changes its own copy, which is graded row by row."""

import sqlite3

from rollmill import Sqlite, Suite, Task, call


def sql(db, statement: str) -> list:
    """Run one SQLite statement on the shop's database, and return its rows."""
    return db["shop"].execute(statement).fetchmany(100)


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
