"""Whole sweeps with known truths, in memory: the stopping rule and the report's own code work on their outcomes."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rollmill.reducer.comparisons import Comparer, against_earlier_selves, correct
from rollmill.reducer.estimates import spread
from rollmill.reducer.scan import DictionaryEncoder
from rollmill.reducer.stopping import Arm, StoppingRule, TaskLabel
from rollmill.reducer.summaries import summarise
from rollmill.reducer.tally import TRIAL, Tally
from rollmill.store.manifest import CellRecord
from tests.support.known_truth import SHAPES, task_rates

EQUAL, SMALL, DETECTABLE, CLEAR = "equal", "small", "detectable", "clear"
"""Small is half of the full sweep's detectable size, and clear is 5 to 25 points."""
_MANY_TASKS = 3000


@dataclass
class World:
    """A population of tasks. An arm draws `interplay` of them anew, which leaves its mean alone."""

    random: np.random.Generator
    shape: str
    mean: float
    tasks: int
    interplay: float
    group_size: int

    @classmethod
    def draw(cls, seed, interplay=False, group_size=1):
        random = np.random.default_rng(seed)
        shape, mean, tasks = random.choice(SHAPES), random.uniform(0.3, 0.7), int(random.integers(100, 501))
        shape = "varied" if interplay and shape == "alike" else shape
        return cls(random, shape, mean, tasks - tasks % group_size, interplay * random.uniform(0.1, 0.5), group_size)

    def baseline(self, tasks):
        return np.repeat(task_rates(self.random, self.shape, self.mean, tasks // self.group_size), self.group_size)

    def arm(self, baseline, effect):
        anew = np.repeat(self.random.random(len(baseline) // self.group_size) < self.interplay, self.group_size)
        chances = np.where(anew, self.baseline(len(baseline)), baseline)
        return chances + effect * ((1 - chances) / (1 - self.mean) if effect > 0 else chances / self.mean)

    def families(self, tasks):
        return np.arange(tasks) // self.group_size + 1 if self.group_size > 1 else None

    def effect(self, kind, repeats):
        sign = self.random.choice([-1, 1])
        if kind in (EQUAL, CLEAR):
            return sign * self.random.uniform(0.05, 0.25) * (kind == CLEAR)
        size, baseline = 0.0, self.baseline(_MANY_TASKS)
        for _ in range(2):  # an effect adds scatter of its own
            arm = self.arm(baseline, sign * size)
            noise = np.mean(arm * (1 - arm) + baseline * (1 - baseline)) / repeats
            between = spread(arm - baseline, self.families(_MANY_TASKS)).variance * _MANY_TASKS
            size = min(2.82 * np.sqrt((noise + between) / self.tasks), 0.29)
        return sign * size * (0.5 if kind == SMALL else 1)

    def outcomes(self, chances, repeats):
        return self.random.random((repeats, len(chances))) < chances


def stops(world, outcomes, errors=0.0):
    """After how many repeats the rule stops each arm. `errors` of the failing trials have no score at the time."""
    task_ids, groups = [str(task) for task in range(world.tasks)], world.families(world.tasks)
    labels = {task: TaskLabel(None, None if groups is None else str(groups[at])) for at, task in enumerate(task_ids)}
    arms = [Arm(task_ids) for _ in outcomes]
    rule = StoppingRule(arms[0], arms[1:], labels, len(outcomes[0]))
    while not rule.is_over:
        for arm, own in zip(arms, outcomes, strict=True):
            for repeat in range(len(arm.outcomes), arm.stopped_after or rule.repeats):
                lost = ~own[repeat] & (world.random.random(world.tasks) < errors)
                arm.repeat(repeat)[:] = np.where(lost, np.nan, own[repeat])
        rule.look()
    return [arm.stopped_after for arm in arms]


def line(world, name, outcomes, stopped_after=None, run="run"):
    """As a scan of the stored rows leaves it."""
    cell = CellRecord(
        suite="s", arm=name, factors={}, tasks=world.tasks, repeats=len(outcomes), stopped_after=stopped_after
    )
    trials = np.zeros(cell.planned, TRIAL)
    trials["repeat"], task = np.divmod(np.arange(cell.planned), world.tasks)
    trials["task_id"], trials["passed"], trials["duration_s"] = task + 1, outcomes[:stopped_after].ravel(), np.nan
    if (groups := world.families(world.tasks)) is not None:
        trials["group"] = groups[task]
    return Tally(run, cell, "s", name, planned=cell.planned, trials=trials)


def codes(world):
    encoder = DictionaryEncoder()
    encoder.values = pa.array(map(str, range(world.tasks + 1)))
    return {"task_id": encoder}


def _comparisons(world, lines):
    found = Comparer(lines, lines[0], codes(world), {"run": "run"}).arms()
    correct(found)
    return found


class Result(NamedTuple):
    """Of one sweep. Each list has a value for each arm that it applies to."""

    used: float
    same_verdict: list[bool]
    equal_called_different: list[bool]
    """For the sweep as a whole: any of its equal arms."""
    difference_covered: list[bool]
    rate_covered: list[bool]
    power_lost: list[int]


def sweep(world, kinds, repeats, errors=0.0):
    """The same outcomes, reported whole and as `stop_early` leaves them."""
    effects, baseline = [world.effect(kind, repeats) for kind in kinds], world.baseline(world.tasks)
    outcomes = [world.outcomes(one, repeats) for one in (baseline, *(world.arm(baseline, size) for size in effects))]
    lines = [line(world, str(at), outcomes[at], stop) for at, stop in enumerate(stops(world, outcomes, errors))]
    early = _comparisons(world, lines)
    full = _comparisons(world, [line(world, str(at), own) for at, own in enumerate(outcomes)])
    rates = [summarise(one).ci95 for one in lines]
    arms = list(zip(kinds, effects, early, full, strict=True))

    def found(comparison, effect):
        return comparison.verdict == ("better" if effect > 0 else "worse")

    return Result(
        sum(one.planned for one in lines) / (len(lines) * world.tasks * repeats),
        [ours.verdict == theirs.verdict for _, _, ours, theirs in arms],
        [any(ours.verdict != "indistinguishable" for kind, _, ours, _ in arms if kind == EQUAL)] * (EQUAL in kinds),
        [ours.ci95[0] <= effect <= ours.ci95[1] for _, effect, ours, _ in arms],
        [low <= world.mean + effect <= high for (low, high), effect in zip(rates, [0, *effects], strict=True)],
        [found(theirs, size) - found(ours, size) for kind, size, ours, theirs in arms if kind == DETECTABLE],
    )


def gate(world, arms, repeats, drop=False, stop_early=False, certain=False):
    """Whether a rerun has a worse arm. The drop is in one arm, of the size that `compare` gave as detectable before.

    With `certain`, a task always passes or always fails, as at temperature 0.
    """

    def rerun(size):
        baseline, runs = world.baseline(world.tasks), {}
        old = [world.arm(baseline, 0) for _ in range(arms)]
        luck = world.random.random(world.tasks)
        for run, chances in {"old": old, "new": [*old[:-1], old[-1] * (1 - size / world.mean)]}.items():
            chances = [luck < one for one in chances] if certain else chances
            outcomes = [world.outcomes(one, repeats) for one in chances]
            stopped = stops(world, outcomes) if stop_early else [None] * arms
            runs[run] = [line(world, str(at), outcomes[at], stopped[at], run) for at in range(arms)]
        earlier = dict(zip(runs["new"], runs["old"], strict=True))
        return against_earlier_selves(earlier, codes(world), {run: run for run in runs})[0]

    size = min(rerun(0)[-1].detectable, world.mean) if drop else 0
    return any(one.verdict == "worse" for one in rerun(size))


def figure(results, name):
    """A mean and its standard error. The sample is the sweep, since its arms share a baseline."""
    means = [np.mean(values) for result in results if (values := getattr(result, name))]
    return (np.mean(means), np.std(means) / np.sqrt(len(means))) if means else None
