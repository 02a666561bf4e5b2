"""A user's own suite, with an option for each way in which one can be large."""

from rollmill import Suite, Task, Tool, call

MARK = "moved-to-bay"
"""In each tool result once, so that a mock can tell the turn in any API's request."""


def move(db, first: int, count: int, bay: str) -> dict:
    """Move `count` pallets to a bay, from number `first` on."""
    for number in range(first, first + count):
        pallet = db["pallets"][f"p{number}"]
        pallet["place"]["bay"] = bay
        pallet["history"].append({"event": "move", "to": bay})
        db["log"]["today"]["moves"].append({"pallet": f"p{number}", "to": bay})
    return {"status": MARK, "last": pallet}


def arguments_of(turn, writes=1):
    return {"first": turn * writes, "count": writes, "bay": f"B{turn % 40}"}


def pallet(number):
    return {
        "sku": f"SKU-{number * 7919 % 100_003}",
        "weight": 20 + number % 811 / 4,
        "place": {"bay": "A0", "shelf": number % 12},
        "history": [{"event": "received", "by": f"clerk{number % 37}"}],
    }


def suite(
    lists: int = 10, turns: int = 4, rows: int = 1000, writes: int = 1, unordered: bool = False, rpm: int | None = None
):
    solution = [call("move", **arguments_of(turn, writes)) for turn in range(turns)]
    return Suite(
        "warehouse",
        system="You run a warehouse. Move only what you are asked to. " * 20,
        state={
            "pallets": {f"p{number}": pallet(number) for number in range(max(rows, turns * writes))},
            "log": {"today": {"moves": []}},
        },
        tools=[Tool.from_function(move, rpm=rpm)],
        tasks=[Task(id=f"t{n}", prompt=f"Work through list {n}.", solution=solution) for n in range(lists)],
        unordered=["log.today.moves"] if unordered else [],
    )
