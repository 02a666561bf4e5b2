import pytest

import rollmill
from tests.support.counter import outcomes, write_sweep
from tests.support.kills import AGENTS, Killer


@pytest.mark.parametrize("agent", AGENTS.values(), ids=AGENTS)
def test_kills_at_random_moments_end_in_the_rows_of_an_undisturbed_run(tmp_path, model, agent):
    """`python -m tests.perf.kills` is the long version."""
    sweep = write_sweep(tmp_path, model, tasks=40, repeats=10, **agent)
    rollmill.run(sweep, out=tmp_path / "undisturbed", quiet=True)
    model.latency, killer = 0.1, Killer(sweep, tmp_path / "killed", model, seed=0)
    killer.strike(0, "start-up", "driver")
    killer.strike(2, "running", "driver", worker_kills=1)
    for moment in ("commit", "replay", "commit", "running"):
        killer.strike(0, moment, "everything")
    model.latency = 0
    killer.finish()
    assert outcomes(tmp_path / "killed") == outcomes(tmp_path / "undisturbed")
    assert set(rollmill.open(tmp_path / "killed").trials.to_table()["restarts"].to_pylist()) == {0}
