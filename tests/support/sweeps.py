"""A small suite with options, and sweeps on it."""

from rollmill.sweep.load import load_sweep
from rollmill.sweep.planner import make_plan

SUITE = '''
from dataclasses import replace

from rollmill import Suite, Task, call


def refund(db, order_id: str) -> str:
    """Refund an order."""
    db["orders"][order_id]["status"] = "refunded"
    return "Refunded \\x1b[2J[bold]"


def suite(tone: str = "plain", needs: list[str] = [], ids: list[str] = ["1", "2", "007", "1.10", "a[0]"]):
    made = Suite(
        name="shop",
        system=f"Be {tone}.",
        state={"orders": {"o1": {"status": "paid"}, "o2": {"status": "paid"}}},
        tools=[refund],
        tasks=[Task(id=id, prompt=f"Refund o1 ({id}).", solution=[call("refund", order_id="o1")]) for id in ids],
    )
    made.info = replace(made.info, needs=frozenset(needs), defaults={"agent": {"temperature": 0, "max_steps": 30}})
    return made
'''

HEAD = """\
endpoints:
  local: {base_url: "http://127.0.0.1:1/v1"}
models:
  big: {endpoint: local, name: large-model}
  small: {name: small-model}
"""


def write_sweep(folder, text="", suites="[./shop.py]", agent="big", head=HEAD):
    """`text` starts on line 8."""
    if not (folder / "shop.py").exists():
        (folder / "shop.py").write_text(SUITE)
    (folder / "sweep.yaml").write_text(f"{head}suites: {suites}\nagent: {agent}\n{text}\n")
    return folder / "sweep.yaml"


def plan_of(folder, text="", overrides=None, **parts):
    return make_plan(load_sweep(write_sweep(folder, text, **parts), overrides))


def arm_names(plan):
    return [cell.arm for cell in plan.job.cells]
