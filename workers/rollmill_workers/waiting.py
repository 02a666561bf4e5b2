"""What a live trial is waiting for. It is read off the trial's stack on demand, so trials spend nothing on it."""

import asyncio
from typing import Any

from rollmill_workers.models.client import Client


def waiting_for(task: asyncio.Task[None]) -> str:
    answer, role = "its turn", None
    awaited: Any = task.get_coro()
    while frame := getattr(awaited, "cr_frame", None):
        names = frame.f_locals
        match frame.f_code.co_qualname.rpartition("."):
            case "Episode", _, "_call" if "name" in names:
                answer = f"tool {names['name']}"
            case "Speaker", _, "ask":
                role = names["self"].caller.role
                answer = f"a retry of the {role}'s call"
            case "CallQueue", _, "queue":
                answer = f"the {role}'s quota"
            case "ToolAdmission", _, "enter":
                answer = "room for its tools"
            case "Connections", _, "take":
                answer = "a free connection"
            case _, _, "reset" | "respond" | "grade" | "close" as step if role is None:
                answer = f"the environment's {step}"
            case _ if frame.f_code is Client.send.__code__:
                answer = f"the {role}'s model"
        awaited = awaited.cr_await
    return answer
