"""What a reader must know about one suite's numbers, in words."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from rollmill.reducer.forks import fork_warnings
from rollmill.reducer.formats.tables import money, some
from rollmill.reducer.layout import grouped
from rollmill.reducer.records import SuiteRemarks
from rollmill.reducer.tally import Tally, restart_bounds
from rollmill.store.folder import with_suffix
from rollmill.store.reader import StoredRun
from rollmill.store.rewinds import read_rewinds
from rollmill.terminal import counted
from rollmill_workers.trial.symptoms import CALLS_AS_TEXT, NO_TOOL_CALLED, REQUESTED_REASONING, TRUNCATED_PROMPT


def remarks_on(lines: Sequence[Tally], more_warnings: Sequence[str]) -> SuiteRemarks:
    notes = dict.fromkeys(note for line in lines for note in line.cell.notes)
    findings = (finding for line in lines for finding in line.cell.findings)
    warnings = dict.fromkeys([*_warnings(lines), *findings, *more_warnings])
    return SuiteRemarks(suite=lines[0].suite, notes=[*notes, *_dropped_defaults(lines)], warnings=list(warnings))


def run_warnings(label: str, run: StoredRun, lines: Sequence[Tally], left_out: int) -> Iterator[str]:
    """About one run, whose `lines` of a suite these are."""
    location, can_run = run.location.rstrip("/"), run.manifest.kind != "import"
    if crashed := _labels(lines, "stop_reason")["agent_error"]:
        are_programs = [_is_a_program(line) for line in lines if line.labels["stop_reason"]["agent_error"]]
        who = "The agent's program" if all(are_programs) else "The agent" if any(are_programs) else "The agent function"
        trials = counted(crashed, "trial")
        yield f"{who} crashed in {trials} of run {label} (agent_error), scored 0. {crash_advice(run)}"
    if source := run.manifest.reused_from:
        fresh = shlex.join(["rollmill", "run", location, "--out", with_suffix(location, "-fresh")])
        yield (
            f"Reused: {label} reuses replies of {source}. Edits chosen after reading that run's failures flatter "
            "the score."
        ) + f" For a fresh run: `{fresh}`" * can_run
    if run.manifest.fork:
        yield from fork_warnings(run.manifest.fork)
    if any(line.stop for line in lines):
        lift = shlex.join(["rollmill", "resume", location, "--set", "stop_early=false"])
        yield _stopped_early(label, lines) + f" To run the rest: `{lift}`" * can_run
    yield from run.manifest.unchecked_changes
    if left_out and (rewinds := read_rewinds(run.folder)):
        versions = some(str(rewind.version) for rewind in rewinds)
        yield (
            f"Left out: {counted(left_out, 'trial')} stored in {label}, of weights that were discarded when the feed "
            f"went back to version {versions}, or of arms or tasks that its sweep no longer has."
        )
    elif left_out:
        yield (
            f"Left out: {counted(left_out, 'trial')} stored in {label}, of arms, tasks or repeats that its sweep no "
            "longer has. They count again if the sweep takes them back."
        )


def crash_advice(run: StoredRun) -> str:
    """The viewer puts a link in its place."""
    return f"To list them and read a traceback: `{shlex.join(['rollmill', 'show', run.location.rstrip('/')])}`"


def _stopped_early(label: str, lines: Sequence[Tally]) -> str:
    stopped = [line for line in lines if line.stop]
    said = [f"Stopped early: in {label}, more repeats were unlikely to change the verdicts against its baseline."]
    if saved := sum(line.saved for line in stopped):
        costs = [cost * line.saved for line in stopped if (cost := line.mean("cost_usd")) is not None]
        worth = f", about {money(sum(costs))} of the agent's cost" if len(costs) == len(stopped) else ""
        said.append(f"That saved {saved:,} of {saved + sum(line.planned for line in lines):,} trials{worth}.")
    arms = grouped({line.arm: line for line in stopped}.values(), lambda line: line.cell.planned_repeats)
    limits = [f"k = {k} for {some(line.arm for line in arms[k])}" for k in sorted(arms)]
    return (
        f"{' '.join(said)} There is no pass^k or pass@k beyond {'; '.join(limits)}. Its arms are paired on their "
        "shared repeats, and intervals are widened for the stop."
    )


def _warnings(lines: Sequence[Tally]) -> Iterator[str]:
    arms = grouped(lines, lambda line: line.arm)
    simulated = [arm for arm, parts in arms.items() if parts[0].cell.simulated]
    if simulated:
        which = "these results" if len(simulated) == len(arms) else f"the results of {', '.join(simulated)}"
        yield f"Simulated: {which} come from the simulated model and say nothing about a real one."
    if lines[0].suite != lines[0].cell.suite and not lines[0].forked_from:
        yield f"These tasks are not part of {lines[0].cell.suite}'s headline score."
    scored, planned = sum(len(line.trials) for line in lines), sum(line.planned for line in lines)
    if any(line.provisional for line in lines):
        share = f"{scored:,} of {planned:,} planned trials are scored" if scored < planned else "the run is unfinished"
        yield f"Provisional: {share}. Comparisons use only what both arms have completed."
    errors = _labels(lines, "error_kind")
    if errors:
        yield f"Errors have no score, and count as failures only in the floor: {_listed(errors)}."
    if raised := _labels(lines, "tool_exceptions"):
        yield (
            f"Tools raised exceptions that the model saw as errors: {_listed(raised)}. A tool's bug lowers the score; "
            "raise ToolError where a refusal is meant."
        )
    for arm, parts in arms.items():
        if restarted := sum(int(part.trials["restarted"].sum()) for part in parts):
            low, high = restart_bounds(np.concatenate([part.trials for part in parts]))
            yield (
                f"{arm} has {counted(restarted, 'restarted trial')}: an interruption forced a fresh draw. With them "
                f"all failed, pass@1 is {low:.3f}. The true rate may also be higher: {high:.3f} with them all passed."
            )
        if not parts[0].cell.simulated:
            yield from _broken_setup(arm, parts)
        models = _labels(parts, "model")
        if len(models) > 1:
            yield f"{arm} was answered by several models: {_listed(models)}."
        priced, trials = sum(part.known["cost_usd"] for part in parts), sum(len(part.trials) for part in parts)
        if 0 < priced < trials:
            yield f"{arm} has a cost for only {priced:,} of {trials:,} trials, so its totals are unknown."


def _dropped_defaults(lines: Sequence[Tally]) -> Iterator[str]:
    for arm, parts in grouped(lines, lambda line: line.arm).items():
        if dropped := _labels(parts, "dropped_defaults"):
            listed = ", ".join(f"{label} ({counted(count, 'trial')})" for label, count in sorted(dropped.items()))
            yield f"{arm}: defaults that the model does not accept were dropped: {listed}."


def _broken_setup(arm: str, parts: Sequence[Tally]) -> Iterator[str]:
    symptoms = _labels(parts, "symptom")
    if count := symptoms[TRUNCATED_PROMPT]:
        yield (
            f"{arm}: in {counted(count, 'trial')} the server counted far fewer tokens than were sent, so it may have "
            "cut the prompt. Raise its context length (Ollama: OLLAMA_CONTEXT_LENGTH, and set the endpoint's `server` "
            "to ollama), and start a new run."
        )
    if symptoms[REQUESTED_REASONING] and not any(part.trials["passed"].any() for part in parts):
        yield (
            f"{arm} never passed, and the prompt asks for reasoning in tags, which `reply` and `messages` leave out. "
            "A grader that checks the tags must take `raw_reply`; then regrade."
        )
    if count := symptoms[CALLS_AS_TEXT]:
        yield (
            f"{arm}: in {counted(count, 'failed trial')} the model wrote tool calls as text, and none ran. Switch on "
            "the server's tool-call parser (vLLM: --enable-auto-tool-choice --tool-call-parser; llama.cpp: --jinja)."
        )
    elif symptoms[NO_TOOL_CALLED] and not any(map(_may_have_called_a_tool, parts)):
        yield (
            f"{arm} never called a tool. Check that the model and its chat template support tools, and that the agent "
            "passes them; or use `agent.strategy: react`."
        )


def _is_a_program(line: Tally) -> bool:
    return bool(line.cell.settings.get("agent.command"))


def _may_have_called_a_tool(line: Tally) -> bool:
    """`tool_calls` leaves out a program's own tools, so there only the symptom tells."""
    own = _is_a_program(line) and line.labels["symptom"][NO_TOOL_CALLED] < len(line.trials)
    return bool(own or line.sums["tool_calls"] or len(line.errors))


def _labels(lines: Sequence[Tally], column: str) -> Counter[str]:
    counts: Counter[str] = Counter()
    for line in lines:
        counts.update(line.labels[column])
    return counts


def _listed(counts: Counter[str]) -> str:
    return some((f"{label} ({count:,})" for label, count in counts.most_common(5)), 5, len(counts))
