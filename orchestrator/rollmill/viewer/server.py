"""The viewer's HTTP server: read-only, on loopback behind a token, and serving no file but runs' images."""

import asyncio
import errno
import json
import re
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from aiohttp import web

from rollmill.query.images import read_image
from rollmill.reducer.html.rendering import asset
from rollmill.url_token import new_token, path_after
from rollmill.viewer.data.snapshot import SnapshotCache
from rollmill.viewer.pages import overview, progress, tasks, trial_list, trials
from rollmill.viewer.pages.query import Query
from rollmill.viewer.rendering import render
from rollmill_envs.errors import InputError

DEFAULT_PORT = 7878

_PAGES = {
    "/": ("overview.html", overview.overview),
    "/compare": ("compare.html", overview.old_and_new),
    "/tasks": ("tasks.html", tasks.tasks),
    "/task": ("task.html", trials.task),
    "/trials": ("trials.html", trial_list.trials),
    "/trial": ("trial.html", trials.trial),
    "/progress": ("progress.html", progress.progress),
}
_ASSETS = {"/viewer.css": "text/css", "/viewer.js": "text/javascript"}
# Any port, since a tunnel may change it. Any other name could be one that a web page has pointed at this machine.
_LOOPBACK_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE)
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; img-src 'self' data:; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}
_LONGEST_ADDRESS = 1 << 16


@asynccontextmanager
async def serve(snapshots: SnapshotCache, port: int | None = None, ticket: str | None = None) -> AsyncIterator[str]:
    """Serve, and give the URL, which ends in a new token. Without a port: the usual one, or any if that is taken.

    `ticket` stands for the token once. It is for a browser's command line, which other users can read.
    """
    token = new_token()
    with ThreadPoolExecutor(1) as pages:  # Neither matplotlib nor the snapshot cache may be used by two threads.

        async def handle(request: web.BaseRequest) -> web.Response:
            nonlocal ticket
            path = path_after(token, request.path)
            if ticket and path_after(ticket, request.path) is not None:
                ticket, path = None, ""
            response = _refusal(request, path)
            if response is None and not path:  # Relative links need the slash.
                response = web.Response(status=302, headers={"Location": f"/{token}/"})
            elif response is None:
                response = await asyncio.wrap_future(pages.submit(respond, snapshots, Query(path or "", request.query)))
            response.headers.update(_HEADERS)
            return response

        server = web.Server(handle, access_log=None, max_line_size=_LONGEST_ADDRESS, handler_cancellation=True)
        runner = web.ServerRunner(server, shutdown_timeout=1)
        await runner.setup()
        try:
            await _listen(runner, port)
            yield f"http://127.0.0.1:{runner.addresses[0][1]}/{token}"
        finally:
            await runner.cleanup()


async def _listen(runner: web.ServerRunner, port: int | None) -> None:
    try:
        await web.TCPSite(runner, "127.0.0.1", DEFAULT_PORT if port is None else port).start()
    except OSError as error:
        if port is not None or error.errno != errno.EADDRINUSE:
            raise InputError(f"cannot listen on port {port} ({error.strerror}): choose another --port") from error
        await _listen(runner, 0)


def _refusal(request: web.BaseRequest, path: str | None) -> web.Response | None:
    if not _LOOPBACK_HOST.fullmatch(request.headers.get("Host", "")):
        return web.Response(status=403, text="The viewer answers only as localhost or 127.0.0.1.")
    if path is None:
        return web.Response(
            status=401, text="Open the URL that `rollmill view` printed. Its token is new at each start."
        )
    if request.method not in ("GET", "HEAD"):
        return web.Response(status=405, text="The viewer is read-only.", headers={"Allow": "GET, HEAD"})
    return None


def respond(snapshots: SnapshotCache, query: Query) -> web.Response:
    if query.path in _ASSETS:
        return web.Response(text=asset(query.path[1:]), content_type=_ASSETS[query.path])
    try:
        snapshot = snapshots.current()
        if query.path == "/trial.json":
            return web.json_response(text=json.dumps(trials.stored_record(snapshot, query), indent=2, default=str))
        if query.path == "/image":
            data, media_type = read_image(snapshot.runs[query.choice("run", list(snapshot.runs))], query.text("name"))
            return web.Response(body=data, content_type=media_type)
        if query.path == "/trial" and not query.text("id"):
            return web.Response(status=302, headers={"Location": trials.address_of_worst(snapshot, query)})
        if query.path not in _PAGES:
            raise InputError("There is no such page.")
        if not snapshot.report.suites:
            raise InputError("This run plans no trials, so there is nothing to show.")
        template, page = _PAGES[query.path]
        values = page(snapshot, query)
        values |= {"query": query, "link": query.link, "snapshot": snapshot, "behind": snapshots.behind}
        page_text = render(template, query.search, activities=snapshot.activities(), **values)
        return web.Response(text=page_text, content_type="text/html")
    except InputError as error:
        return web.Response(status=404, text=render("problem.html", problem=str(error)), content_type="text/html")
