"""`rollmill run`."""

import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from rollmill.cli.running import AcceptChanges, Address, Assignments, run_to_the_end
from rollmill_envs.errors import InputError

SWEEP_SUFFIXES = (".yaml", ".yml", ".json")
_ENDPOINT = "default"


def command(
    sweep: Annotated[
        str,
        typer.Argument(metavar="SWEEP", help="A sweep file, a run whose sweep to take, or a suite such as ./suite.py."),
    ],
    out: Annotated[
        str | None,
        typer.Option(metavar="RUN", help="The run directory; an existing one is resumed. [default: runs/NAME]"),
    ] = None,
    assignments: Assignments = None,
    address: Address = None,
    reuse: Annotated[
        str | None, typer.Option(metavar="OLD", help="Keep this run's replies wherever the request is the same.")
    ] = None,
    accept_changes: AcceptChanges = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the sweep and estimate its cost and time.")] = False,
    simulate: Annotated[bool, typer.Option("--simulate", help="Use the simulated model: no key, no cost.")] = False,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="The agent's model.")] = None,
    user_model: Annotated[str | None, typer.Option(metavar="NAME", help="The simulated user's model.")] = None,
    judge_model: Annotated[str | None, typer.Option(metavar="NAME", help="The judge's model.")] = None,
    base_url: Annotated[str | None, typer.Option(metavar="URL", help="The server of all these models.")] = None,
    api: Annotated[
        str | None, typer.Option(metavar="NAME", help="Its API: openai-chat (default), openai-responses or anthropic.")
    ] = None,
    api_key_env: Annotated[
        str | None, typer.Option(metavar="VARIABLE", help="The environment variable that holds its key.")
    ] = None,
    repeats: Annotated[int | None, typer.Option(metavar="N", help="Trials of each task.")] = None,
    limit: Annotated[int | None, typer.Option(metavar="N", help="Take each suite's first N tasks.")] = None,
) -> None:
    """Run a sweep file, or one suite on one model."""
    from rollmill.runtime.runner import prepare
    from rollmill.store.reader import StoredRun
    from rollmill.sweep.load import load_sweep, parse_assignments, stored_sweep

    stored = StoredRun(sweep) if "://" in sweep or Path(sweep, "run.json").expanduser().is_file() else None
    is_file = (
        bool(stored) or sweep.lower().endswith(SWEEP_SUFFIXES) or (not sweep.endswith(".py") and _is_data_file(sweep))
    )
    if simulate and not is_file:
        model = model or "simulated"
    flags = {
        "agent.model": model,
        "user.model": user_model,
        "judge.model": judge_model,
        "repeats": repeats,
        "suite.limit": limit,
        "simulate": simulate or None,
    }
    overrides = _given(flags) | parse_assignments(assignments or [])
    endpoint = _given({"base_url": base_url, "api": api, "api_key_env": api_key_env})
    if is_file and endpoint:
        raise InputError("a sweep file names its own endpoints. Change one with --set endpoints.NAME.base_url=URL.")
    source = sweep if is_file else {"suites": [sweep], "endpoints": _endpoints(endpoint, model)}
    started_in = os.getcwd()
    old = None if reuse is None else StoredRun(reuse)
    loaded = stored_sweep(stored.manifest, overrides) if stored else load_sweep(source, overrides)
    launch = prepare(loaded, out, with_keys=not dry_run, reuses=old, started_in=started_in)
    launch = replace(launch, accept_changes=accept_changes, sweep_arguments=list(_sweep_arguments(sys.argv[2:])))
    if dry_run:
        from rollmill.cli.dry_run import describe

        describe(launch)
    else:
        run_to_the_end(launch, address)


def _sweep_arguments(arguments: list[str]) -> Iterator[str]:
    """The command's own arguments, without those that name runs."""
    words = iter(arguments)
    for word in words:
        if word in ("--out", "--reuse"):
            next(words, None)
        elif not word.startswith(("--out=", "--reuse=", "--accept-changes")):
            yield word


def _is_data_file(name: str) -> bool:
    """A file under another suffix, or a pipe, as from a shell's process substitution."""
    return Path(name).exists() and not Path(name).is_dir()


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _endpoints(written: dict[str, Any], model: str | None) -> dict[str, Any]:
    """The one-line form's endpoint. On the host of the model's provider, that provider's API is the default."""
    from rollmill.sweep.keys import same_host
    from rollmill_workers.models.providers import provider_for

    if not written:
        return {}
    provider = provider_for(model or "")
    if provider and same_host([*provider.replicas, written.get("base_url", provider.replicas[0])]):
        return {_ENDPOINT: provider.model_dump(include={"api", "base_url"}) | written}
    if "base_url" not in written:
        raise InputError("--api and --api-key-env describe a server. Name it with --base-url.")
    return {_ENDPOINT: written}
