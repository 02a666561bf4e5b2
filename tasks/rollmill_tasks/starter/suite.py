"""A small help desk. Replace the state, the tools and the tasks with your own."""

from typing import Any

from rollmill import Suite, Task, ToolError, call, check

State = dict[str, Any]

POLICY = """You work at a shop's help desk. Use the tools to do what the customer asks, then tell them the outcome.
- Only a paid order can be cancelled or sent to another address. Once it has shipped, it is too late.
- Only a delivered order can be refunded, and only within 30 days of delivery.
- If a request breaks these rules, change nothing and say why."""


def order(email: str, item: str, price: float, status: str, days_since_delivery: int | None = None) -> State:
    return {
        "email": email,
        "item": item,
        "price": price,
        "status": status,
        "days_since_delivery": days_since_delivery,
        "address": "1 Sample Street",
    }


ORDERS = {
    "o1": order("a@example.com", "kettle", 39.0, "delivered", 3),
    "o2": order("a@example.com", "toaster", 54.5, "paid"),
    "o3": order("b@example.com", "desk lamp", 25.0, "shipped"),
    "o4": order("b@example.com", "floor lamp", 89.0, "paid"),
    "o5": order("c@example.com", "blender", 120.0, "delivered", 45),
    "o6": order("c@example.com", "mug", 8.0, "paid"),
    "o7": order("c@example.com", "teapot", 22.0, "paid"),
}


# A tool takes the trial's own copy of the state first. Its signature and docstring become its schema.
def find_orders(db: State, email: str) -> State:
    """List a customer's orders by id."""
    return {key: row for key, row in db["orders"].items() if row["email"] == email}


def get_order(db: State, order_id: str) -> Any:
    """Look up one order."""
    if order_id not in db["orders"]:
        raise ToolError(f"There is no order {order_id}.")  # The model sees this text, and can try again.
    return db["orders"][order_id]


def cancel(db: State, order_id: str) -> str:
    """Cancel an order."""
    get_order(db, order_id)["status"] = "cancelled"
    return "Cancelled."


def refund(db: State, order_id: str) -> State:
    """Refund an order in full."""
    row = get_order(db, order_id)
    if row["status"] == "refunded":
        raise ToolError("This order has already been refunded.")
    row["status"] = "refunded"
    return {"refunded": row["price"]}


def change_address(db: State, order_id: str, address: str) -> str:
    """Send an order somewhere else.

    Args:
        address: The street address, exactly as the customer wrote it.
    """
    get_order(db, order_id)["address"] = address
    return "Changed."


tasks = [
    # Graded by `solution`: any route to the same final state passes.
    Task("refund", "Please refund order o1.", solution=[call("refund", order_id="o1")]),
    Task("cancel", "Cancel order o2, please.", solution=[call("cancel", order_id="o2")]),
    Task(
        "new-address",
        'Send order o4 to "9 Test Lane" instead.',
        solution=[call("change_address", order_id="o4", address="9 Test Lane")],
    ),
    Task(
        "find-then-cancel",
        "I am b@example.com and no longer want the floor lamp.",
        solution=[call("find_orders", email="b@example.com"), call("cancel", order_id="o4")],
    ),
    Task(
        "two-requests",
        "This is a@example.com. Refund my kettle and cancel my toaster.",
        solution=[call("refund", order_id="o1"), call("cancel", order_id="o2")],
    ),
    Task(
        "half-allowed",
        "Refund order o5 and cancel order o6.",
        solution=[call("get_order", order_id="o5"), call("cancel", order_id="o6")],
    ),
    # `state` gives one task its own start.
    Task(
        "just-in-time",
        "Can I still get my money back for order o5? If so, do it.",
        state={"orders": {"o5": {"days_since_delivery": 29}}},
        solution=[call("get_order", order_id="o5"), call("refund", order_id="o5")],
    ),
    # `says` requires words in the agent's replies, as well as the right state.
    Task("price", "What did order o2 cost?", solution=[call("get_order", order_id="o2")], says=["54.50"]),
    Task(
        "too-late",
        "Cancel order o3. If you can't, tell me its status.",
        solution=[call("get_order", order_id="o3")],
        says=["shipped"],
    ),
    Task(
        "refund-amount",
        "Refund order o1 and tell me how much I get back.",
        solution=[call("refund", order_id="o1")],
        says=["39"],
    ),
    # `checks` give partial credit. One that already holds at the start is a guardrail, and earns nothing.
    Task(
        "cancel-all",
        "I am c@example.com. Cancel everything that can still be cancelled.",
        checks=[
            check("mug cancelled", lambda db: db["orders"]["o6"]["status"] == "cancelled"),
            check("teapot cancelled", lambda db: db["orders"]["o7"]["status"] == "cancelled"),
            check("blender left alone", lambda db: db["orders"]["o5"] == ORDERS["o5"]),
        ],
        solution=[call("cancel", order_id="o6"), call("cancel", order_id="o7")],
        match_solution=False,  # The solution then serves only `audit` and `--simulate`.
    ),
    # A `grade` function returns a bool, or a reward from 0 to 1.
    Task(
        "loose-address",
        "I've moved to number 4 on Demo Road. Update order o2.",
        grade=lambda db: {"4", "demo", "road"} <= set(db["orders"]["o2"]["address"].lower().replace(",", " ").split()),
        solution=[call("change_address", order_id="o2", address="4 Demo Road")],
        match_solution=False,
    ),
]

suite = Suite(
    name="starter",
    system=POLICY,
    state={"orders": ORDERS},
    tools=[find_orders, get_order, cancel, refund, change_address],
    tasks=tasks,
)
