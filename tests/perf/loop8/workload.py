"""loop8: a 6 KB system prompt, 14 tools (8.7 KB), 8 model calls and 7 tool results of 1 KB from the trial's state."""

import json
import os

TURNS = int(os.environ.get("LOOP_TURNS", 8))
"""More turns go round the same seven orders."""
SYSTEM = "".join(f"Policy {n}: look the order up and check whose it is before you amend it.\n" for n in range(90))[
    :6000
]
TOOL_NAMES = [f"amend_order{n}" for n in range(14)]
TOOL_DESCRIPTION = (
    "Make one amendment to an order that belongs to this customer, and get back the full order as JSON. Ask for the "
    "customer's consent first, because an amendment is final. Orders that have left the warehouse cannot be amended."
)
TOOL_PARAMETERS = {
    "type": "object",
    "properties": {
        "order_id": {"type": "string", "description": "The order to be amended."},
        "quantity": {"type": "integer", "description": "How many units it has."},
        "note": {"type": "string", "description": "Why it is being amended."},
    },
    "required": ["order_id", "quantity", "note"],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": TOOL_DESCRIPTION, "parameters": TOOL_PARAMETERS}}
    for name in TOOL_NAMES
]
START = {f"o{turn}": 0 for turn in range(7)}
CALLS = [
    (TOOL_NAMES[turn % 14], {"order_id": f"o{turn % 7}", "quantity": turn + 1, "note": "as wished"})
    for turn in range(TURNS - 1)
]
GOAL = {arguments["order_id"]: arguments["quantity"] for _, arguments in CALLS}


def opening(customer):
    return f"This is customer {customer}. Amend all seven of my orders."


def amend(orders, order_id, quantity, note):
    orders[order_id] = quantity
    lines = [{"sku": f"{order_id}-{n:04}", "title": "Enamel teapot, 1.2 l", "units": quantity} for n in range(13)]
    return json.dumps({"order_id": order_id, "note": note, "state": dict(orders), "lines": lines})
