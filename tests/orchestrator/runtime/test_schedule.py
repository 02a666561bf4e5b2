from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from rollmill import Suite, Task
from rollmill.runtime.schedule import Schedule
from rollmill.store.recovery import Done
from rollmill.sweep.load import load_sweep
from rollmill.sweep.planner import make_plan


def plan_of(tasks, repeats, matrix):
    suite = Suite("s", tasks=[Task(id=str(n), prompt="?", says=["yes"]) for n in range(tasks)])
    endpoints = {"local": {"base_url": "http://127.0.0.1:9/v1"}}
    sweep = {"suites": [suite], "repeats": repeats, "endpoints": endpoints, "agent": {"model": "m"}, "matrix": matrix}
    return make_plan(load_sweep(sweep, {}))


def take(schedule):
    return schedule.take(lambda cell: True)


@settings(max_examples=30)
@given(st.integers(1, 5), st.integers(1, 4), st.data())
def test_each_missing_trial_is_taken_once(tasks, repeats, data):
    plan = plan_of(tasks, repeats, {"agent.temperature": [0, 1]})
    every = [(str(task), repeat) for task in range(tasks) for repeat in range(repeats)]
    done = data.draw(st.lists(st.sampled_from(every), min_size=1, unique=True))
    schedule = Schedule(plan, {0: Done.of(done)})
    remaining = schedule.remaining
    leases = list(iter(lambda: take(schedule), None))
    assert len({lease.trial_id for lease in leases}) == len(leases) == remaining
    assert {(lease.task_id, lease.repeat) for lease in leases if lease.cell == 0} == set(every) - set(done)
    assert {(lease.task_id, lease.repeat) for lease in leases if lease.cell == 1} == set(every)


def test_arms_and_tasks_advance_together_in_a_plan_too_large_to_list():
    schedule = Schedule(plan_of(10, 10**7, {"agent.temperature": [0, 1, 2]}), {})
    leases = [take(schedule) for _ in range(60)]
    assert set(Counter((lease.cell, lease.task_id) for lease in leases).values()) == {2}


def test_a_slow_model_keeps_only_its_share_of_the_slots():
    schedule = Schedule(plan_of(10, 100, {"agent.model": ["slow", "fast"]}), {})
    live = [take(schedule) for _ in range(10)]
    for _ in range(500):
        fast = next(lease for lease in live if lease.cell == 1)
        live.remove(fast)
        schedule.ended(fast, None)
        live.append(take(schedule))
    assert Counter(lease.cell for lease in live) == {0: 5, 1: 5}
