"""Paired differences: each arm against the baseline, and each factor's levels against the baseline's."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rollmill.reducer.estimates import ALPHA, Array, detectable_drop, holm, paired_test
from rollmill.reducer.layout import grouped
from rollmill.reducer.metrics import correct_metrics, metric_differences
from rollmill.reducer.records import Comparison
from rollmill.reducer.scan import DictionaryEncoder
from rollmill.reducer.tally import Tally, TaskScores, families
from rollmill.terminal import counted
from rollmill_envs.protocol import CONDITIONS

FLIPS_LISTED = 50


class _Shared(NamedTuple):
    """Both sides' pass rates on the tasks that they share."""

    task_id: Array
    group: Array
    arm: Array
    baseline: Array
    refused: Array
    """Tasks left out because their content differs between the runs."""
    sides: list[tuple[TaskScores, TaskScores]]


class Comparer:
    """Compares lines that have the same suite and slice."""

    def __init__(
        self,
        lines: Sequence[Tally],
        baseline: Tally,
        codes: dict[str, DictionaryEncoder],
        sources: Mapping[str, str],
        gated: int = 0,
    ) -> None:
        """`gated` is how many arms a gate compares with their earlier selves. There, edited tasks pair too."""
        self._gated = gated
        self._lines, self._baseline, self._codes, self._task_ids = lines, baseline, codes, codes["task_id"]
        self._sources = sources
        """For each run, the one in which its conversations took place."""
        self.warnings: list[str] = []

    def arms(self) -> list[Comparison]:
        others = (line for line in self._lines if line is not self._baseline)
        found = [self._compare([(line, self._baseline)], line.arm, self._baseline.arm, None) for line in others]
        return [comparison for comparison in found if comparison]

    def main_effects(self) -> list[Comparison]:
        """Only arms of one run that agree on every other factor are paired, so exclusions confound nothing."""
        found = []
        for factor, usual in self._baseline.cell.factors.items():
            pairs: dict[str, list[tuple[Tally, Tally]]] = {}
            for alike in _alike_but_for(factor, self._lines):
                controls = [line for line in alike if line.cell.factors[factor] == usual]
                for line in alike:
                    if len(controls) == 1 and line is not controls[0]:
                        pairs.setdefault(line.cell.factors[factor], []).append((line, controls[0]))
            found += [self._compare(pairs[level], f"{factor}={level}", f"{factor}={usual}", factor) for level in pairs]
        return [comparison for comparison in found if comparison]

    def _compare(
        self, pairs: Sequence[tuple[Tally, Tally]], arm: str, baseline: str, factor: str | None
    ) -> Comparison | None:
        shared = _averaged([self._shared(*pair) for pair in pairs])
        if len(shared.refused):
            examples = ", ".join(self._task_ids.decode(shared.refused[:3]))
            self.warnings.append(
                f"Refused to compare {arm} with {baseline} on {len(shared.refused):,} of "
                f"{len(shared.refused) + len(shared.task_id):,} shared tasks, such as {examples}: "
                "their content or their suite's differs between the runs."
            )
        if not len(shared.task_id):
            if not len(shared.refused) and not factor:
                self.warnings.append(f"{arm} and {baseline} have no completed task in common, so are not compared.")
            return None
        if not factor:
            self.warnings += self._other_differences(*pairs[0])
        moves = (shared.arm - shared.baseline).round(12)
        gained, lost = (np.flatnonzero(sign * moves > 0.5) for sign in (1, -1))
        lines = [line for pair in pairs for line in pair]
        stop = min((line.stop for line in lines if line.stop), default=None)
        sample = shared.arm, shared.baseline, families(shared.task_id, shared.group), stop
        test = paired_test(*sample)
        if self._gated:
            drop = detectable_drop(*sample, float(shared.sides[0][0].scored.mean()), self._gated)
            test = test._replace(detectable=drop and max(drop, test.detectable or 0))
        return Comparison(
            suite=self._baseline.suite,
            arm=arm,
            baseline=baseline,
            factor=factor,
            slice=self._baseline.slice,
            simulated=any(line.cell.simulated for line in lines),
            provisional=any(line.provisional for line in lines),
            tasks=len(shared.task_id),
            refused_tasks=len(shared.refused),
            arm_rate=float(shared.arm.mean()),
            baseline_rate=float(shared.baseline.mean()),
            **test._asdict(),
            gained=len(gained),
            lost=len(lost),
            gained_tasks=self._largest(shared.task_id[gained], moves[gained]),
            lost_tasks=self._largest(shared.task_id[lost], -moves[lost]),
            metrics=metric_differences(shared.sides, shared.task_id, shared.group, self._baseline.scales, stop),
        )

    def _other_differences(self, arm: Tally, baseline: Tally) -> Iterator[str]:
        """What sets two runs apart that the names of their arms do not show."""
        if arm.run == baseline.run:
            return
        fewer, more = sorted(side.cell.planned_repeats for side in (arm, baseline))
        if self._gated and fewer < more:
            yield f"{arm.arm} is compared on the {counted(fewer, 'repeat')} that both runs have, of {more}."
        if self._sources[arm.run] == self._sources[baseline.run]:
            yield f"{arm.run} and {baseline.run} hold the same conversations, graded twice."
            return
        if self._gated:
            return
        ours, theirs = arm.cell.suite_identity, baseline.cell.suite_identity
        if ours and theirs and (changed := sorted(name for name in CONDITIONS if ours.get(name) != theirs.get(name))):
            yield f"{arm.arm} and {baseline.arm} also differ in the suite's {', '.join(changed)}."

    def _largest(self, task_id: Array, moves: Array) -> list[str]:
        return self._task_ids.decode(task_id[np.argsort(-moves, kind="stable")[:FLIPS_LISTED]])

    def _shared(self, arm: Tally, baseline: Tally) -> _Shared:
        same_source = self._sources[arm.run] == self._sources[baseline.run]
        ours, theirs = _completed_by_both(arm, baseline, bool(self._gated) or _cut_short(arm, baseline, same_source))
        here, there, same = self._paired(ours, theirs, same_source)
        refused, here, there = ours.task_id[here[~same]], here[same], there[same]
        group = np.where(theirs.group[there] > 0, theirs.group[there], ours.group[here])
        return _Shared(ours.task_id[here], group, ours.rates[here], theirs.rates[there], refused, [(ours, theirs)])

    def refused(self, arm: Tally) -> Array:
        """The tasks whose content differs from that in the baseline's run."""
        same_source = self._sources[arm.run] == self._sources[self._baseline.run]
        here, _, same = self._paired(arm.scores, self._baseline.scores, same_source)
        tasks: Array = arm.scores.task_id[here[~same]]
        return tasks

    def _paired(self, ours: TaskScores, theirs: TaskScores, same_source: bool) -> tuple[Array, Array, Array]:
        """Where each side has the tasks that both have, and whether each of those is the same task."""
        _, here, there = np.intersect1d(ours.task_id, theirs.task_id, assume_unique=True, return_indices=True)
        same = np.ones(len(here), bool)
        if not (same_source or self._gated):
            # Within a run, a `suite.*` factor changes tasks on purpose, so any version in the baseline's run will do.
            versions = [line.scores.task_hash for line in self._lines if line.run == self._baseline.run]
            unmatched = np.flatnonzero(~np.isin(ours.task_hash[here], np.concatenate(versions)))
            hashes = (ours.task_hash[here[unmatched]], theirs.task_hash[there[unmatched]])
            same[unmatched] = [
                not hashes_differ(*pair) for pair in zip(*map(self._codes["task_hash"].decode, hashes), strict=True)
            ]
        return here, there, same


def against_earlier_selves(
    earlier: Mapping[Tally, Tally], codes: dict[str, DictionaryEncoder], sources: Mapping[str, str]
) -> tuple[list[Comparison], defaultdict[str, list[str]]]:
    """With the warnings for each suite. One worse arm fails a gate, so all suites are corrected together."""
    found, warnings = [], defaultdict[str, list[str]](list)
    for now, before in earlier.items():
        comparer = Comparer([now], before, codes, sources, gated=len(earlier))
        found += comparer.arms()
        warnings[now.suite] += comparer.warnings
    correct(found)
    return found, warnings


def correct(family: Sequence[Comparison]) -> None:
    """Adjust for the number of comparisons, and give each its verdict."""
    correct_metrics(family)
    for comparison, adjusted in zip(family, holm([comparison.p_value for comparison in family]), strict=True):
        comparison.p_adjusted = adjusted
        if adjusted < ALPHA:
            comparison.verdict = "better" if comparison.delta > 0 else "worse"


def hashes_differ(one: str, other: str) -> bool:
    """An imported task has no hash, or another tool's as `tool:hash`. Only hashes of one kind can be compared."""
    return bool(one and other) and one != other and one.rpartition(":")[0] == other.rpartition(":")[0]


def _alike_but_for(factor: str, lines: Sequence[Tally]) -> list[list[Tally]]:
    def others(line: Tally) -> tuple[str, frozenset[tuple[str, str]]]:
        return line.run, frozenset(item for item in line.cell.factors.items() if item[0] != factor)

    return list(grouped((line for line in lines if factor in line.cell.factors), others).values())


def _averaged(pairs: Sequence[_Shared]) -> _Shared:
    if len(pairs) == 1:
        return pairs[0]
    task_id, group, arm, baseline, refused = (np.concatenate(column) for column in list(zip(*pairs, strict=True))[:-1])
    codes, first, task, count = np.unique(task_id, return_index=True, return_inverse=True, return_counts=True)
    rates = np.bincount(task, arm) / count, np.bincount(task, baseline) / count
    return _Shared(codes, group[first], *rates, refused, [sides for pair in pairs for sides in pair.sides])


def _cut_short(arm: Tally, baseline: Tally, same_source: bool) -> bool:
    """Whether one stopped early, and the other has a plan of repeats to cut to its length. A feed has none."""
    return bool(arm.stop or baseline.stop) and (same_source or arm.open_ended == baseline.open_ended)


def _completed_by_both(arm: Tally, baseline: Tally, shared_repeats: bool) -> tuple[TaskScores, TaskScores]:
    """Short trials finish first and score differently, so a line that is behind is not a fair sample of itself."""
    sides = (arm, baseline)
    if not any(side.provisional and len(side.trials) < side.planned for side in sides):
        if shared_repeats and arm.cell.planned_repeats != baseline.cell.planned_repeats:
            shared = min(side.cell.planned_repeats for side in sides)
            return arm.first_repeats(shared), baseline.first_repeats(shared)
        return arm.scores, baseline.scores
    # Dense, so that `isin` looks them up in a table instead of sorting.
    width = 1 + max(int(side.trials["repeat"].max(initial=0)) for side in sides)
    slots = [side.trials["task_id"].astype(np.int64) * width + side.trials["repeat"] for side in sides]
    keep = [np.isin(slots[0], slots[1]), np.isin(slots[1], slots[0])]
    whole = np.intersect1d(_whole_repeats(arm), _whole_repeats(baseline))
    in_whole = [kept & np.isin(side.trials["repeat"], whole) for side, kept in zip(sides, keep, strict=True)]
    keep = in_whole if in_whole[0].any() else keep
    return _scores(arm, keep[0]), _scores(baseline, keep[1])


def _scores(line: Tally, kept: Array) -> TaskScores:
    return line.scores if kept.all() else TaskScores.of(line.trials.compress(kept))


def _whole_repeats(line: Tally) -> Array:
    """The repeats in which every task has ended."""
    repeats, ended = np.unique(np.concatenate([line.trials["repeat"], line.errors["repeat"]]), return_counts=True)
    whole: Array = repeats[ended * line.cell.planned_repeats >= line.planned]
    return whole
