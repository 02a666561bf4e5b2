"""What a run of forks is, in words."""

from collections.abc import Iterator

from rollmill.store.manifest import ForkRecord
from rollmill.terminal import counted


def fork_warnings(fork: ForkRecord) -> Iterator[str]:
    yield (
        f"Forks: these are no score of {fork.arm}. They go on from its trial {fork.trial_id[:12]} of task "
        f"{fork.task_id!r} in {fork.run}, which took {counted(fork.replies, 'step')}; 'at N' kept its first N replies."
    )
    if fork.changes:
        yield f"Since that trial, {'; '.join(fork.changes)}."
    if fork.step is None:
        yield finding_in_words(fork)


def finding_in_words(fork: ForkRecord) -> str:
    if not (finding := fork.finding):
        return "The search for the reply that lost the trial is unfinished."
    if finding.step:
        chance = min(finding.chances[finding.step], 0.99)
        return f"Reply {finding.step} of {fork.replies} lost the trial ({chance:.0%} sure)."
    if finding.passes_whole:
        return (
            "A fork that keeps every reply passes, so no reply can be blamed. The grading or a limit has changed, "
            "or chance decided the trial."
        )
    if not finding.any_passed:
        return (
            "No fork passed, so no reply can be blamed. The model may be unable to do the task, or always answer "
            "alike: try --set with another agent.model or agent.temperature."
        )
    likeliest = ", ".join(f"reply {reply} ({chance:.0%})" for reply, chance in finding.chances.items())
    return f"No one reply clearly lost the trial.{f' Likeliest: {likeliest}.' * bool(likeliest)} Try more --repeats."
