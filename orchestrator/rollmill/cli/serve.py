"""`rollmill serve`."""

import json
import sys
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Annotated, Any

import typer

from rollmill.cli.running import Address, Assignments, stop_on_a_signal
from rollmill.terminal import plain
from rollmill_envs.errors import InputError


def command(
    sweep: Annotated[str, typer.Argument(metavar="SWEEP", help="A sweep file.")],
    out: Annotated[str | None, typer.Option(metavar="RUN", help="Also serve the feed, and store it here.")] = None,
    assignments: Assignments = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Any but loopback needs $ROLLMILL_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes a free one.")] = 8765,
    group_size: Annotated[int, typer.Option(min=1, metavar="N", help="Trials in a group.")] = 8,
    max_staleness: Annotated[int, typer.Option(min=0, metavar="N", help="Versions that a group may be behind.")] = 4,
    batch_size: Annotated[int | None, typer.Option(min=1, metavar="N", help="Groups for each version.")] = None,
    keep_flat: Annotated[bool, typer.Option("--keep-flat", help="Deliver groups with equal rewards too.")] = False,
    score: Annotated[str | None, typer.Option(metavar="FILE[:NAME]", help="Gives a group's training rewards.")] = None,
    sampler: Annotated[
        str | None, typer.Option(metavar="FILE[:NAME]", help="Chooses the tasks; `signal` favours those with one.")
    ] = None,
    ack_timeout: Annotated[
        float, typer.Option(min=0.01, max=1e6, metavar="SECONDS", help="Until an unacknowledged group comes again.")
    ] = 600,
    state: Annotated[Path | None, typer.Option(metavar="FILE", help="Go on from what /feed/state gave.")] = None,
    allow_test_split: Annotated[bool, typer.Option("--allow-test-split", help="Feed a test split.")] = False,
    simulate: Annotated[bool, typer.Option("--simulate", help="Send every call to the simulated model.")] = False,
    address: Address = None,
) -> None:
    """Serve a sweep's suites as an OpenEnv environment and, with --out, its RL feed over HTTP. Ctrl-C stops it."""
    import uvloop

    from rollmill.feed.api import Feed
    from rollmill.runtime.display import log_to_stderr
    from rollmill.serve.server import serve
    from rollmill.sweep.load import load_sweep, parse_assignments
    from rollmill.threads import closing_loop

    log_to_stderr()
    loaded = load_sweep(sweep, parse_assignments(assignments or []), simulate=simulate)
    feed = None
    if out is None and (score or sampler):
        raise InputError("--score and --sampler are for the feed: add --out RUN.")
    if out is not None:
        feed = Feed(
            loaded,
            out=out,
            group_size=group_size,
            max_staleness=max_staleness,
            batch_size=batch_size,
            drop_flat=not keep_flat,
            score=_load(score, "score") if score else None,
            sampler=_sampler(sampler) if sampler else None,
            state=_read_state(state) if state else None,
            allow_test_split=allow_test_split,
            address=address,
        )
    with closing_loop(uvloop.new_event_loop()) as loop:
        loop.run_until_complete(
            _until_a_signal(serve(loaded, feed, host=host, port=port, ack_timeout=ack_timeout), feed is not None)
        )
    if feed:
        stats = feed.stats
        dropped = "".join(f", {count:,} dropped as {reason}" for reason, count in stats.dropped.most_common())
        print(f"{stats.delivered:,} groups delivered{dropped}. Trials are in {plain(feed.out)}.", file=sys.stderr)


def _sampler(reference: str) -> Any:
    from rollmill.feed.samplers import SignalSampler
    from rollmill_tasks.user_code import blamed_on

    sampler = SignalSampler if reference == "signal" else _load(reference, "sampler")
    with blamed_on("--sampler"):
        return sampler() if isinstance(sampler, type) else sampler


def _load(reference: str, option: str) -> Any:
    """A file's or a module's object, whose name is the option's unless it follows a colon."""
    from rollmill_tasks.user_code import import_located, locate, split_name

    place, name = split_name(reference, option)
    if (found := getattr(import_located(*locate(place, Path.cwd())), name, None)) is None:
        raise InputError(f"--{option}: {place} is not a Python file or module that defines `{name}`.")
    return found


def _read_state(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"--state {path}: {error}. It should hold what GET /feed/state gave.") from None


async def _until_a_signal(server: AbstractAsyncContextManager[str], has_feed: bool) -> None:
    async with server as url:
        stop = stop_on_a_signal()
        print(url, flush=True)
        feed = "The feed is under it, at /feed/next." if has_feed else "Add --out RUN to serve the RL feed too."
        print(f"Serving OpenEnv at that URL; Ctrl-C stops it. {feed}", file=sys.stderr, flush=True)
        await stop.wait()
