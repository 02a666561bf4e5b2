"""Trials that grow, on a worker whose memory is a count of what they hold."""

import asyncio
import random
import types

import psutil
import pytest

from rollmill_workers.host import growth
from rollmill_workers.host.growth import Growth, Use
from rollmill_workers.host.memory import Memory, machine_memory

MB = 1 << 20
ROOM, RESERVE = 800 * MB, 120 * MB
STEPS = 20


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(growth, "_SOONEST_S", 0)
    monkeypatch.setattr(growth, "_LATEST_S", 0)
    monkeypatch.setattr(growth, "_STILL_S", float("inf"))


class Machine:
    def __init__(self, gives_back):
        self.held, self.peak, self.gives_back = {}, 0, gives_back
        self.growth = Growth(self.use, lambda name: True)

    def use(self):
        return Use(len(self.held), sum(self.held.values()) if self.gives_back else self.peak, ROOM, 0)

    async def trial(self, name, sizes, at_end=None):
        self.held[name] = 0
        for size in sizes:
            await asyncio.sleep(0)
            if turn := self.growth.step(name, STEPS):
                await turn
            self.held[name] += size
            self.peak = max(self.peak, sum(self.held.values()))
        if at_end:
            await at_end()
        del self.held[name]
        self.growth.leave(name)


GROWTH = {
    "steady": lambda number: [MB] * STEPS,
    "late": lambda number: [1000] * (STEPS - 5) + [4 * MB] * 5,
    "uneven": lambda number: [3 * MB if number >= 130 else 1000] * STEPS,
    "of any length": lambda number: [2 * MB] * random.Random(number).randint(1, STEPS),
}


@pytest.mark.parametrize("gives_back", [True, False])
@pytest.mark.parametrize("kind", GROWTH)
async def test_trials_that_would_fill_memory_several_times_all_finish_within_it(kind, gives_back):
    machine = Machine(gives_back)
    await asyncio.gather(*(machine.trial(str(number), GROWTH[kind](number)) for number in range(200)))
    assert ROOM / 2 < machine.peak < ROOM + RESERVE


async def test_trials_that_fit_may_all_wait_for_each_other(monkeypatch):
    monkeypatch.setattr(growth, "_STILL_S", 0)
    monkeypatch.setattr(growth, "_STILL_AT_WORK_S", 0)
    machine, everyone = Machine(True), asyncio.Barrier(170)
    await asyncio.gather(*(machine.trial(str(number), [MB] * 4, everyone.wait) for number in range(170)))
    assert machine.peak == 680 * MB


async def test_a_slow_model_does_not_let_the_others_fill_memory(monkeypatch):
    monkeypatch.setattr(growth, "_STILL_S", 0)
    monkeypatch.setattr(growth, "_STILL_AT_WORK_S", float("inf"))
    machine = Machine(True)

    async def slow_reply():
        for _ in range(50):
            await asyncio.sleep(0)

    await asyncio.gather(*(machine.trial(str(number), [4 * MB, 0], slow_reply) for number in range(400)))
    assert machine.peak < 0.9 * ROOM


@pytest.mark.parametrize(
    ("own", "folder", "limit", "use", "cache"),
    [
        ("0::/", "", "memory.max", "memory.current", "inactive_file"),
        ("0::/job/step", "job", "memory.max", "memory.current", "active_file"),
        ("4:memory:/docker/1f", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    ],
)
def test_a_control_groups_limit_counts(tmp_path, monkeypatch, own, folder, limit, use, cache):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(total=9000, available=8000))
    group = f"sys/fs/cgroup/{folder}"
    files = {"sys/fs/cgroup/job/step/memory.max": "max", "proc/self/cgroup": f"3:cpu:/\n{own}"}
    files |= {f"{group}/{limit}": "1000", f"{group}/{use}": "700", f"{group}/memory.stat": f"anon 400\n{cache} 300"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert machine_memory(tmp_path) == Memory(1000, 600)
    assert machine_memory(tmp_path / "elsewhere") == Memory(9000, 8000)
