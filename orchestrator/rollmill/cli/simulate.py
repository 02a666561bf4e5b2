"""`rollmill simulate`."""

import shlex
import sys
from collections.abc import Callable, Iterable
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rollmill.cli.running import Assignments, stop_on_a_signal
from rollmill.terminal import as_argument, plain
from rollmill_envs.errors import InputError

if TYPE_CHECKING:
    from rollmill.simulator.server import Simulator
    from rollmill.sweep.spec import Sweep


def command(
    sweep: Annotated[str, typer.Argument(metavar="SWEEP", help="The sweep file whose tasks the model plays.")],
    assignments: Assignments = None,
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="On 127.0.0.1; 0 takes a free one.")] = 0,
    mistakes: Annotated[float, typer.Option(metavar="SHARE", help="Of trials with a mistake, roughly.")] = 0.3,
    do_nothing: Annotated[bool, typer.Option("--do-nothing", help="Make no tool call.")] = False,
    replay: Annotated[Path | None, typer.Option(metavar="FILE", help="Play these recorded conversations.")] = None,
    latency: Annotated[float, typer.Option(metavar="SECONDS", help="The median wait for a reply.")] = 0,
    latency_spread: Annotated[float, typer.Option(metavar="SIGMA", help="1 gives that wait a heavy tail.")] = 0,
    rpm: Annotated[float | None, typer.Option(metavar="N", help="Requests a minute.")] = None,
    tpm: Annotated[float | None, typer.Option(metavar="N", help="Tokens a minute.")] = None,
    max_in_flight: Annotated[int | None, typer.Option(metavar="N", help="Requests at once.")] = None,
    limit_headers: Annotated[bool, typer.Option(help="Tell clients of the limits.")] = True,
    faults: Annotated[float, typer.Option(min=0, max=1, metavar="SHARE", help="Of calls that fail.")] = 0,
    seed: Annotated[int, typer.Option(metavar="N", help="For mistakes, waits and faults.")] = 0,
) -> None:
    """Serve the simulated model for a sweep, until Ctrl-C."""
    import uvloop
    from pydantic import ValidationError

    from rollmill.runtime.runner import default_out
    from rollmill.simulator import Behaviour, ServerFaults
    from rollmill.simulator.server import Simulator
    from rollmill.sweep.load import load_sweep, parse_assignments
    from rollmill.sweep.planner import UNSERVED_URL, make_plan
    from rollmill_workers.settings import Limits

    try:
        behaviour = Behaviour(
            seed=seed,
            mistakes=mistakes,
            do_nothing=do_nothing,
            replay=replay,
            latency=latency,
            latency_spread=latency_spread,
            limits=Limits(rpm=rpm, tpm=tpm, max_in_flight=max_in_flight),
            limit_headers=limit_headers,
            faults=ServerFaults.evenly(faults),
        )
    except ValidationError as error:
        problem = error.errors()[0]
        flag = "faults" if error.title == ServerFaults.__name__ else str(problem["loc"][0]).replace("_", "-")
        raise InputError(f"--{flag}: {problem['msg']}.") from None
    loaded = load_sweep(sweep, parse_assignments(assignments or []))
    plan = make_plan(loaded, UNSERVED_URL, with_keys=False)
    cells = plan.job.cells
    aliases = sorted({model.alias for cell in cells for model in cell.models})
    run = ["rollmill", "run", as_argument(sweep), *_new_out(default_out(plan)), *_as_options(assignments or [])]
    uvloop.run(_serve(Simulator(cells, behaviour), port, lambda url: run + _pointing_at(url, loaded, aliases)))


async def _serve(simulator: "Simulator", port: int, run_command: Callable[[str], list[str]]) -> None:
    stop = stop_on_a_signal()
    async with simulator.listen(port) as base_url:
        print(base_url, flush=True)
        print(
            f"Serving the simulated model; Ctrl-C stops it. In another terminal:\n"
            f"  {plain(shlex.join(run_command(base_url)))}\nCounts are at {base_url}/stats",
            file=sys.stderr,
            flush=True,
        )
        await stop.wait()
    stats = simulator.stats
    print(f"{stats.calls:,} calls, {stats.refused:,} over a limit, {stats.faults.total():,} failed.", file=sys.stderr)


def _new_out(default: str) -> list[str]:
    """An earlier rehearsal there would be resumed, and if it had finished, no call would reach this server."""
    if not Path(default).exists():
        return []
    return ["--out", next(out for n in count(2) if not Path(out := f"{default}-{n}").exists())]


def _pointing_at(base_url: str, sweep: "Sweep", aliases: list[str]) -> list[str]:
    """Options that send every call here without a key, and keep each endpoint's limits and timeouts."""
    settings = []
    for name, endpoint in sweep.endpoints.items():
        settings.append(f"endpoints.{name}.base_url={base_url}")
        keys = dict.fromkeys(("api_key_env", "api_key_command", "headers"))
        for field, wanted in ({"api": "openai-chat", "server": "vllm"} | keys).items():
            if getattr(endpoint, field) not in (wanted, None, {}):
                settings.append(f"endpoints.{name}.{field}={wanted or 'null'}")
    if len(sweep.endpoints) > 1:  # A model that names none of them would be called at its provider.
        unplaced = [alias for alias in aliases if alias not in sweep.models or not sweep.models[alias].endpoint]
        settings += [f"models.{alias}.endpoint={next(iter(sweep.endpoints))}" for alias in unplaced]
    return _as_options(settings or [f"endpoints.simulated.base_url={base_url}"])


def _as_options(settings: Iterable[str]) -> list[str]:
    return [word for setting in settings for word in ("--set", setting)]
