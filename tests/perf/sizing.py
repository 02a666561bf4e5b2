"""What GPT-4o's recorded airline conversations cost a worker: CPU a trial, memory a live trial, and memory at rest."""

import gzip
import json

import uvloop

from rollmill.simulator import Behaviour
from rollmill_tasks.data_home import data_home
from rollmill_tasks.loader import SuiteRef
from tests.perf import harness

TRIALS, REPEATS, PASSES = 200, 4, 84
BLOCKS = 1, 3


class WorkerHold(harness.Hold):
    async def wait(self):
        if self._missing == 1:
            [worker] = [process for process in harness.descendants() if "RayWorker" in process.name()]
            self.worker_rss = worker.memory_info().rss
        await super().wait()


async def main():
    replay = data_home() / "tau-bench/airline_gpt4o_replay.jsonl.gz"
    recorded = [json.loads(line) for line in gzip.decompress(replay.read_bytes()).splitlines()]
    steps = {(str(each["task_index"]), each["trial"]): each["steps"] for each in recorded}
    simulator = harness.HoldingSimulator(
        [SuiteRef("tau-bench", {"domain": "airline"})],
        Behaviour(replay=replay),
        last_turn=lambda trial: steps[trial.task_id, trial.repeat % REPEATS] - 1,
    )
    cpu_s, rss = [], []
    async with simulator.listen() as url:
        for blocks in BLOCKS:
            simulator.hold = WorkerHold(TRIALS * blocks)
            suite = {"use": "tau-bench", "domain": "airline"}
            sweep = harness.sweep_for(suite, url, repeats=REPEATS * blocks, concurrency=TRIALS * blocks)
            usage = await harness.measure_sweep(sweep, passes=PASSES * blocks)
            cpu_s.append(sum(seconds for name, seconds in usage.cpu_by_process.items() if "RayWorker" in name))
            rss.append(simulator.hold.worker_rss)
    more = TRIALS * (BLOCKS[1] - BLOCKS[0])
    each = (rss[1] - rss[0]) / more
    print(f"calls a trial       {simulator.stats.calls / TRIALS / sum(BLOCKS):.1f}")
    print(f"CPU a trial         {(cpu_s[1] - cpu_s[0]) / more * 1000:.1f} ms")
    print(f"a live trial        {each / 1024:.0f} KiB, at its last call")
    print(f"a worker at rest    {(rss[0] - each * TRIALS * BLOCKS[0]) / 2**20:.0f} MiB")


if __name__ == "__main__":
    uvloop.run(main())
