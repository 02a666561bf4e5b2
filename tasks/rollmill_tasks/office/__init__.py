"""office: generated business tasks across eight simulated apps."""

from functools import partial
from typing import Annotated, Literal, get_args

from pydantic import Field, NonNegativeInt, PositiveInt

from rollmill_envs.suite import Suite
from rollmill_envs.task import GeneratedTasks
from rollmill_tasks.office.families import Domain
from rollmill_tasks.office.splits import select_ids
from rollmill_tasks.office.story.company import company
from rollmill_tasks.office.story.scene import Difficulty
from rollmill_tasks.office.tasks import SYSTEM, make_task
from rollmill_tasks.office.toolsets import API_TOOLS, Toolset

VERSION = "2"
"""Raise it whenever a task, an app or a check changes: scores do not carry across versions."""


def suite(
    split: Literal["test", "train"] = "test",
    seed: NonNegativeInt = 0,
    limit: PositiveInt | None = None,
    domains: Domain | Annotated[list[Domain], Field(min_length=1)] | None = None,
    difficulty: Difficulty = "medium",
    toolset: Toolset = "api",
    simulated_user: bool = True,
) -> Suite:
    """Make the suite. `seed` picks the train split's tasks; the test split is the same at every seed."""
    ids = select_ids(split, seed, [domains] if isinstance(domains, str) else domains or get_args(Domain), limit)
    make = partial(make_task, toolset=toolset, difficulty=difficulty, simulated_user=simulated_user)
    return Suite(
        "office",
        system=SYSTEM,
        state=company().tables,
        tools=API_TOOLS if toolset == "api" else (),
        tasks=GeneratedTasks(ids, make, needs=["user"] if simulated_user else []),
        # The toolset changes no task, and shows in the tools' schemas.
        version=f"{VERSION}, {difficulty}, {'with' if simulated_user else 'no'} simulated user",
        defaults={"agent": {"max_steps": 80}},
        notes=[f"office version {VERSION}, {split} split"],
        training="test_split" if split == "test" else "allowed",
    )
