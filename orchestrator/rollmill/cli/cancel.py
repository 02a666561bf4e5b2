"""`rollmill cancel`."""

from typing import Annotated

import typer

from rollmill_envs.errors import InputError


def command(
    run: Annotated[str, typer.Argument(metavar="RUN", help="The run directory.")],
    trial_id: Annotated[str, typer.Argument(metavar="TRIAL_ID", help="A live trial's id, or a unique start of it.")],
) -> None:
    """End one live trial. It is recorded as an error, so a resume tries it again."""
    from rollmill.store.reader import StoredRun
    from rollmill.store.requests import request_cancel

    stored = StoredRun(run)
    if not stored.holder():
        raise InputError(f"no process is on {run}, so no trial is live")
    match request_cancel(stored.folder, trial_id):
        case [cancelled]:
            print(f"Cancelled {cancelled}, unless it had just ended.")
        case []:
            raise InputError(f"no live trial's id starts with {trial_id}: `rollmill status --live` lists the slowest")
        case _:
            raise InputError(f"several live trials' ids start with {trial_id}: give more of it")
