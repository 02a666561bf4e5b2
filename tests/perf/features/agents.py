"""A user's own agents on the warehouse: functions, and programs behind the gateway."""

from tests.perf import harness
from tests.perf.features import own_agent, program
from tests.perf.features.bench import Row
from tests.perf.features.running import large, many
from tests.support import loop_agent

FEW = {"concurrency": 4}


def function(name):
    return {"strategy": f"{own_agent.__file__}:{name}", "max_steps": 10**6}


def command(api):
    return {"command": ["{python}", "-S", program.__file__, api], "env": {"PYTHONPATH": str(harness.ROOT)}}


ROWS = {
    "agent": many(100, agent={"strategy": loop_agent.__file__}),
    "agent-concurrent": many(50, agent=function("concurrent")),
    "agent-rewriting": many(100, agent=function("rewriting")),
    "agent-long-episode": Row(50, "turns", large("turns", tasks=2, agent={"strategy": loop_agent.__file__})),
    "concurrent-long-episode": Row(30, "turns", large("turns", tasks=2, agent=function("concurrent"))),
    "rewriting-long-episode": Row(30, "turns", large("turns", tasks=2, agent=function("rewriting"))),
    **{f"program-{api}": Row(5, "trials", large("tasks", agent=command(api), run=FEW)) for api in program.APIS},
    "program-long-episode": Row(30, "turns", large("turns", tasks=2, agent=command("responses"))),
    "trial-gateway": many(20, agent=function("through_gateway"), run=FEW),
}
