"""`rollmill view`."""

import os
import sys
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from rollmill.viewer.data.snapshot import SnapshotCache


def command(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Run directories. Several are compared.")],
    baseline: Annotated[str | None, typer.Option(metavar="ARM", help="Default: the first run's baseline.")] = None,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, metavar="N", help="On 127.0.0.1. Default: 7878, or a free one.")
    ] = None,
    browser: Annotated[bool, typer.Option(help="Open a browser, when run from a desktop's terminal.")] = True,
) -> None:
    """Browse runs, finished or not, until Ctrl-C."""
    import asyncio

    from rollmill.viewer.data.snapshot import SnapshotCache

    asyncio.run(_serve(SnapshotCache(runs, baseline), port, browser and _on_a_desktop()))


def _on_a_desktop() -> bool:
    """Elsewhere `webbrowser` would start a text browser in this terminal."""
    has_screen = sys.platform == "darwin" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
    return has_screen and sys.stdout.isatty()


async def _serve(snapshots: "SnapshotCache", port: int | None, browser: bool) -> None:
    import threading
    import webbrowser

    from rollmill.cli.running import stop_on_a_signal
    from rollmill.url_token import new_token
    from rollmill.viewer.server import serve

    stop, ticket = stop_on_a_signal(), new_token() if browser else None
    async with serve(snapshots, port, ticket) as url:
        print(url, flush=True)
        print("Serving the viewer; Ctrl-C stops it.", file=sys.stderr, flush=True)
        if browser:
            threading.Thread(target=webbrowser.open, args=(f"{url.rpartition('/')[0]}/{ticket}",), daemon=True).start()
        await stop.wait()
