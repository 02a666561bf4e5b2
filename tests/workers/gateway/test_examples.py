"""The example programs whose frameworks the tests install."""

from pathlib import Path

import rollmill
from rollmill.simulator import Behaviour
from rollmill.simulator.server import Simulator
from rollmill_tasks.loader import SuiteRef

EXAMPLES = Path(__file__).parents[3] / "examples/programs"


async def test_the_examples_play_the_simulated_solution(tmp_path):
    arms = {
        name: {"agent.command": ["{python}", str(EXAMPLES / f"with_{name}.py")]}
        for name in ("anthropic", "openai_agents")
    }
    arms["in worker"] = {"agent.strategy": str(EXAMPLES / "in_worker.py")}
    (tmp_path / "suite.py").write_text("from tests.support.gateway import shop\nsuite = shop(user='Be kind.')")
    async with Simulator([SuiteRef(str(tmp_path / "suite.py"))], Behaviour(mistakes=0)).listen() as url:
        sweep = {"suites": [str(tmp_path / "suite.py")], "endpoints": {"e": {"base_url": url}}, "agent": "m"}
        result = await rollmill.run_async(
            sweep | {"arms": arms, "run": {"workers": 0}}, out=tmp_path / "run", quiet=True
        )
    rows = result.trials.to_table().to_pylist()
    assert [(row["passed"], row["stop_reason"], row["steps"]) for row in rows] == [(True, "user_stop", 2)] * 3
