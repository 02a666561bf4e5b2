"""`rollmill data`: get benchmark data."""

import sys
from typing import Annotated

import typer

from rollmill.terminal import plain
from rollmill_envs.errors import InputError

command = typer.Typer(help="Get benchmark data.", no_args_is_help=True, rich_markup_mode=None)


@command.command()
def get(
    benchmark: Annotated[str, typer.Argument(help="tau-bench")],
    source: Annotated[
        str | None,
        typer.Option(
            "--from", metavar="CHECKOUT", help="A checkout of upstream, or a mirror's URL, instead of GitHub."
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace data that is already there.")] = False,
) -> None:
    """Put a benchmark's pinned data in $ROLLMILL_DATA (default: your cache directory) and print its folder."""
    if benchmark != "tau-bench":
        raise InputError(
            f"There is no data to get for {benchmark!r}, only for tau-bench. "
            "thinkingbox and automationbench read your own checkout, given as `path:` in the sweep."
        )
    from rollmill_tasks.tau_bench.data.install import install
    from rollmill_tasks.tau_bench.data.layout import SPLITS, data_folder, has_data

    folder = data_folder()
    if force or source or not all(has_data(folder, domain, splits) for domain, splits in SPLITS.items()):
        install(folder, source)
    else:
        print("The data is already there. To replace it, add --force.", file=sys.stderr)
    print(plain(str(folder)))
