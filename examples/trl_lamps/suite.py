"""A task small enough to learn on a CPU: look at a lamp, press the button of its colour, and say so."""

from rollmill import Suite, Task, call

COLOURS = ("red", "green", "blue", "yellow")


def look(db) -> str:
    """Say the lamp's colour, and unlock the panel."""
    db["room"]["panel"]["locked"] = False
    return db["room"]["lamp"]["colour"]


def press(db, colour: str) -> str:
    """Press a button."""
    panel = db["room"]["panel"]
    if panel["locked"]:
        return "locked"
    panel["pressed"].append(colour)
    return "ok"


# Every prompt is the same, so a policy that does not read the tool's result passes one task in four at best.
suite = Suite(
    name="lamps",
    tools=[look, press],
    tasks=[
        Task(
            id=colour,
            prompt="match the lamp",
            state={"room": {"lamp": {"colour": colour}, "panel": {"locked": True, "pressed": []}}},
            solution=[call("look"), call("press", colour=colour)],
        )
        for colour in COLOURS
    ],
)
