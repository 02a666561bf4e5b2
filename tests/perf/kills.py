"""100 SIGKILLs at seeded random moments must end in exactly the rows of an undisturbed run.

python -m tests.perf.kills [KILLS] [SEED] [built-in|concurrent]
"""

import sys

import rollmill
from tests.perf.harness import scratch, verdict
from tests.support.counter import Model, outcomes, serving, write_sweep
from tests.support.kills import AGENTS, Killer


def main(kills=100, seed=0, agent="built-in"):
    with scratch() as folder, serving(Model()) as model:
        sweep = write_sweep(folder, model, tasks=100, repeats=kills // 2, **AGENTS[agent])
        rollmill.run(sweep, out=folder / "undisturbed", quiet=True)
        needed = model.total
        model.calls.clear()
        model.answered_at.clear()
        model.latency, killer = 0.1, Killer(sweep, folder / "killed", model, seed)
        while killer.moments.total() < kills:
            choose = killer.random.choice
            moment = choose(["start-up", "replay", "running", "commit"])
            killer.strike(choose([0, 2]), moment, choose(["driver", "everything"]), worker_kills=choose([1, 2]))
        model.latency = 0
        killer.finish()
        same = outcomes(folder / "killed") == outcomes(folder / "undisturbed")
        errors = rollmill.open(folder / "killed").errors.count_rows()
        restarts = sum(rollmill.open(folder / "killed").trials.to_table(columns=["restarts"])["restarts"].to_pylist())
    for (victim, moment), count in sorted(killer.moments.items()):
        print(f"{count:>4} kills of {victim} during {moment}")
    print(f"rows equal the undisturbed run's: {same}; errors: {errors}; restarts: {restarts}")
    print(f"{model.total - needed} of {needed} calls were repeated, with 10 in flight")
    return verdict("oldest reply lost to a kill", killer.oldest_repeat_s(), "s", 1) and same and not restarts


if __name__ == "__main__":
    sys.exit(not main(*map(int, sys.argv[1:3]), *sys.argv[3:]))
