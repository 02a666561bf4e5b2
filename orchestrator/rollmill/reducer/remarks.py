"""What a reader must know about one suite's numbers, in words."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rollmill.reducer.layout import grouped
from rollmill.reducer.records import SuiteRemarks
from rollmill.reducer.tally import Tally


def remarks_on(lines: Sequence[Tally], more_warnings: Sequence[str]) -> SuiteRemarks:
    notes = dict.fromkeys(note for line in lines for note in line.cell.notes)
    warnings = dict.fromkeys([*_warnings(lines), *more_warnings])
    return SuiteRemarks(suite=lines[0].suite, notes=list(notes), warnings=list(warnings))


def _warnings(lines: Sequence[Tally]) -> Iterator[str]:
    arms = grouped(lines, lambda line: line.arm)
    simulated = [arm for arm, parts in arms.items() if parts[0].cell.simulated]
    if simulated:
        which = "these results" if len(simulated) == len(arms) else f"the results of {', '.join(simulated)}"
        yield f"Simulated: {which} come from the simulated model and say nothing about a real one."
    if lines[0].suite != lines[0].cell.suite:
        yield f"These tasks are not part of {lines[0].cell.suite}'s headline score."
    scored, planned = sum(len(line.trials) for line in lines), sum(line.planned for line in lines)
    if any(line.provisional for line in lines):
        share = f"{scored:,} of {planned:,} planned trials are scored" if scored < planned else "the run is unfinished"
        yield f"Provisional: {share}. Comparisons use only what both arms have completed."
    errors = _labels(lines, "error_kind")
    if errors:
        yield f"Errors have no score, and count as failures only in the floor: {_listed(errors)}."
    for arm, parts in arms.items():
        models = _labels(parts, "model")
        if len(models) > 1:
            yield f"{arm} was answered by several models: {_listed(models)}."
        priced, trials = sum(part.known["cost_usd"] for part in parts), sum(len(part.trials) for part in parts)
        if 0 < priced < trials:
            yield f"{arm} has a cost for only {priced:,} of {trials:,} trials, so its totals are unknown."


def _labels(lines: Sequence[Tally], column: str) -> Counter[str]:
    counts: Counter[str] = Counter()
    for line in lines:
        counts.update(line.labels[column])
    return counts


def _listed(counts: Counter[str]) -> str:
    shown = ", ".join(f"{label} ({count:,})" for label, count in counts.most_common(5))
    return f"{shown} and {len(counts) - 5:,} more" if len(counts) > 5 else shown
