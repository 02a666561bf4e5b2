"""A task small enough to learn on a CPU: look at a lamp, press the button of its colour, and say so."""

from typing import Literal

from rollmill import Suite, Task, call

COLOURS = ("red", "green", "blue", "yellow")
ROOMS = ("attic", "cellar", "garage", "hall", "kitchen", "porch", "shed", "study")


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


def suite(split: Literal["train", "test"] = "train") -> Suite:
    """Each room has one colour that training never shows there, so a policy that goes by the room fails the test."""
    tasks = [
        Task(
            id=f"{room}-{colour}",
            prompt=f"match the lamp in the {room}",
            state={"room": {"lamp": {"colour": colour}, "panel": {"locked": True, "pressed": []}}},
            solution=[call("look"), call("press", colour=colour)],
        )
        for number, room in enumerate(ROOMS)
        for colour in COLOURS
        if (colour == COLOURS[number % len(COLOURS)]) == (split == "test")
    ]
    training = "test_split" if split == "test" else "allowed"
    return Suite(name=f"lamps-{split}", tools=[look, press], tasks=tasks, training=training)
