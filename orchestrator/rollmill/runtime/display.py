"""Progress on stderr: a live panel on a terminal, and log lines anywhere else."""

import sys
import time
from collections.abc import MutableMapping
from typing import TYPE_CHECKING, Any, Self, TextIO

import structlog

from rollmill.progress import ArmProgress, Progress
from rollmill.spend import amounts
from rollmill.sweep.plan import Plan
from rollmill.terminal import duration, plain
from rollmill_envs.secret_filter import hide
from rollmill_workers.logs import divert_trial_lines

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live

_SECONDS_BETWEEN_LINES = 10
_ARMS_IN_A_LINE = 16
_LINES_AROUND_THE_ARMS = 9

_streams: list[TextIO] = []
"""Stderr as each run under way found it. A tool may have redirected `sys.stderr`, and must not capture our lines."""


def log_to_stderr() -> None:
    """Leave stdout to results. A program that has set structlog up keeps its own settings."""
    if structlog.is_configured():
        return
    structlog.configure(
        processors=[
            divert_trial_lines,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="%Y-%m-%d %H:%M:%S", utc=False),
            # The default formatter would print each frame's locals, keys among them.
            structlog.dev.ConsoleRenderer(
                colors=False, sort_keys=False, pad_event_to=0, exception_formatter=structlog.dev.plain_traceback
            ),
            _harmless,
        ],
        wrapper_class=structlog.make_filtering_bound_logger("info"),
        # Looked up at each line, since the live panel takes stderr over while it shows.
        logger_factory=lambda *_: structlog.PrintLogger(_streams[-1] if _streams else sys.stderr),
    )


def _harmless(_logger: Any, _level: str, line: MutableMapping[str, Any]) -> str:
    return plain(hide(str(line)))


class Display:
    def __init__(self, plan: Plan, out: str, quiet: bool) -> None:
        self._plan = plan
        self._out = out
        self._quiet = quiet
        self._live: Live | None = None
        self._latest: Progress | None = None
        self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
        self._logged_error: str | None = None
        self._log = structlog.get_logger()
        self._marks = {"simulated": True} if any(cell.simulated for cell in plan.job.cells) else {}

    def __enter__(self) -> Self:
        log_to_stderr()
        for notice in self._plan.notices:
            if sys.stderr.isatty():
                print(plain(notice), file=sys.stderr)
            else:
                self._log.info(notice)
        if sys.stderr.isatty() and not self._quiet:
            self._live = self._start_panel()
        self._stream = sys.stderr
        _streams.append(self._stream)
        if not (self._live or self._quiet):
            sizes = [cell.planned for cell in self._plan.manifest.cells]
            self._log.info("starting", out=self._out, trials=sum(sizes), arms=len(sizes), **self._marks)
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()
        elif self._latest and not self._quiet:
            self._log_line("ended", self._latest)
        _streams.remove(self._stream)

    def update(self, progress: Progress) -> None:
        self._latest = progress
        if self._live or self._quiet:
            return
        if progress.last_error and not self._logged_error:
            self._next_line = 0
        if time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            self._log_line("running", progress)

    def _log_line(self, event: str, progress: Progress) -> None:
        scored, planned, errors = _totals(progress)
        facts: dict[str, Any] = {"scored": scored, "planned": planned, "errors": errors}
        facts["elapsed"] = duration(progress.elapsed_s)
        if event == "running":
            facts |= {"live": progress.live, "per_second": round(progress.trials_per_s, 2)}
            if progress.seconds_left is not None:
                facts["left"] = duration(progress.seconds_left)
            if arms := [arm for arm in progress.arms if arm.scored][:_ARMS_IN_A_LINE]:
                facts["provisional"] = {f"{arm.suite} {arm.arm}": round(arm.passed / arm.scored, 3) for arm in arms}
        if progress.spent_usd is not None:
            facts["spent_usd"] = round(progress.spent_usd, 4)
            if len(parts := amounts(progress.spent_usd, progress.estimated_usd, progress.reserved_usd)) > 1:
                facts |= {f"{name}_usd": round(usd, 4) for name, usd in parts.items()}
        if progress.last_error != self._logged_error:
            facts["last_error"] = self._logged_error = progress.last_error
        self._log.info(event, **facts, **self._marks)

    def _start_panel(self) -> "Live | None":
        from rich.console import Console
        from rich.live import Live

        console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        if not console.is_interactive:
            return None
        title = f"{self._plan.manifest.name}{' (simulated)' * bool(self._marks)} -> {self._out}"
        live = Live(
            console=console,
            get_renderable=lambda: panel(title, self._latest, console.height),
            refresh_per_second=2,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
        )
        live.start(refresh=True)
        return live


def _totals(progress: Progress) -> tuple[int, int, int]:
    arms = progress.arms
    return sum(arm.scored for arm in arms), sum(arm.planned for arm in arms), sum(arm.errors for arm in arms)


def panel(title: str, progress: Progress | None, height: int) -> "RenderableType":
    from rich.console import Group
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    def line(text: str, style: str = "") -> Text:
        return Text(" ".join(plain(text).split("\n")), style, no_wrap=True, overflow="ellipsis")

    if progress is None or progress.state == "starting":
        return Group(line(title, "bold"), line("starting workers...", "dim"))
    scored, planned, _ = _totals(progress)
    bar = Table.grid(padding=(0, 2))
    bar.add_row(ProgressBar(planned, scored, width=30), line(f"{scored:,} of {planned:,}  {_pace(progress)}"))

    planned_arms = [arm for arm in progress.arms if arm.planned]
    shown = planned_arms[: max(1, height - _LINES_AROUND_THE_ARMS)]
    suites = len({arm.suite for arm in progress.arms}) > 1
    arms = Table(box=None, pad_edge=False, header_style="dim")
    for heading in ["suite"] * suites + ["arm"]:
        arms.add_column(heading)
    for heading in ("scored", "errors", "passed (provisional)"):
        arms.add_column(heading, justify="right", no_wrap=True)
    for arm in shown:
        names = [line(arm.suite)] * suites + [line(arm.arm)]
        errors = line(f"{arm.errors:,}", "red" if arm.errors else "dim")
        arms.add_row(*names, f"{arm.scored:,}/{arm.planned:,}", errors, _score(arm))

    parts: list[RenderableType] = [line(title, "bold"), bar, line(_load(progress), "dim"), "", arms]
    if hidden := len(planned_arms) - len(shown):
        parts.append(line(f"and {hidden:,} more arms", "dim"))
    if progress.last_error:
        parts.append(line(f"last error: {progress.last_error}", "red"))
    return Group(*parts)


def _score(arm: ArmProgress) -> str:
    return f"{arm.passed / arm.scored:.1%}{' simulated' * arm.simulated}" if arm.scored else "-"


def _pace(progress: Progress) -> str:
    if progress.state == "stopping":
        return "saving and stopping..."
    rate = progress.trials_per_s
    pace = f"{rate:,.1f}/s" if rate >= 1 else f"{rate * 60:.1f}/min"
    return pace if progress.seconds_left is None else f"{pace}  {duration(progress.seconds_left)} left"


def _load(progress: Progress) -> str:
    facts = [f"{duration(progress.elapsed_s)} elapsed", f"{progress.live:,} live"]
    if progress.waiting_for_quota:
        facts.append(f"{progress.waiting_for_quota:,} waiting for quota")
    if progress.spent_usd is not None:
        budget = f" of ${progress.budget_usd:,.2f}" if progress.budget_usd else ""
        how = "simulated" if all(arm.simulated for arm in progress.arms) else "spent"
        parts = amounts(progress.spent_usd, progress.estimated_usd, progress.reserved_usd)
        facts.append(f"${parts.pop('reported'):,.2f}{budget} {how}")
        facts += [f"${usd:,.2f} {name}" for name, usd in parts.items()]
    if progress.refusals:
        facts.append(f"{progress.refusals:,} calls refused")
    return ", ".join(facts + [f"{name} {share:.0%}" for name, share in progress.quota_use.items()])
