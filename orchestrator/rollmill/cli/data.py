"""`rollmill data`: get benchmark data."""

import sys
from typing import Annotated

import typer

from rollmill.terminal import plain
from rollmill_envs.errors import InputError

command = typer.Typer(help="Get benchmark data.", no_args_is_help=True, rich_markup_mode=None)


@command.command()
def get(
    benchmark: Annotated[str, typer.Argument(help="tau-bench or tau2-bench")],
    source: Annotated[
        str | None,
        typer.Option(
            "--from", metavar="CHECKOUT", help="A checkout of upstream, or a mirror's URL, instead of GitHub."
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace data that is already there.")] = False,
) -> None:
    """Put a benchmark's pinned data in $ROLLMILL_DATA (default: your cache directory) and print its folder."""
    if benchmark == "tau-bench":
        from rollmill_tasks.tau_bench.data.install import install
        from rollmill_tasks.tau_bench.data.layout import SPLITS, data_folder, has_data

        folder = data_folder()
        complete = all(has_data(folder, domain, splits) for domain, splits in SPLITS.items())
    elif benchmark == "tau2-bench":
        from rollmill_tasks.tau2_bench import files

        install, folder = files.install, files.data_folder()
        if (complete := files.has_data(folder)) and not (force or source):
            files.verify(folder, None)
    else:
        raise InputError(
            f"There is no data to get for {benchmark!r}, only for tau-bench and tau2-bench. "
            "thinkingbox and automationbench read your own checkout, given as `path:` in the sweep."
        )
    if force or source or not complete:
        install(folder, source)
    else:
        print("The data is already there. To replace it, add --force.", file=sys.stderr)
    print(plain(str(folder)))
