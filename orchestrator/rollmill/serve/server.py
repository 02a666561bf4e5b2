"""The server behind `rollmill serve`."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import structlog
from aiohttp import web
from yarl import URL

from rollmill.feed.api import Feed
from rollmill.feed.engine.planning import for_local_agent
from rollmill.serve.access import guard, read_token
from rollmill.serve.episodes import Episodes
from rollmill.serve.feed_routes import FeedRoutes
from rollmill.serve.openenv import MAX_MESSAGE_BYTES, OpenEnvRoutes
from rollmill.simulator import serve as simulated_model
from rollmill.sweep.load import load_sweep
from rollmill.sweep.planner import make_plan
from rollmill.sweep.spec import Sweep
from rollmill.url_token import new_token
from rollmill_envs.errors import InputError

_SHUTDOWN_S = 0.5
_CAUTIONS = {"evaluation_only": "is for evaluation only: do not train on it.", "test_split": "is a test split."}


@asynccontextmanager
async def serve(
    sweep: Sweep, feed: Feed | None = None, *, host: str = "127.0.0.1", port: int = 0, ack_timeout: float = 600
) -> AsyncIterator[str]:
    """Serve the sweep's suites, and the feed if there is one, while the block lasts. Give the base URL.

    It ends in a new token, unless the user has one: that is a secret which may last, and is never shown.
    """
    own_token = read_token(host)
    token = own_token or new_token()
    root = "" if own_token else f"/{token}"
    app = web.Application(middlewares=[guard(token)], client_max_size=MAX_MESSAGE_BYTES)
    async with AsyncExitStack() as stack:
        sweep = for_local_agent(load_sweep(sweep, {"run.workers": 0, "run.isolation": "shared"}))
        plan = make_plan(sweep)
        if sweep.simulate:
            plan = make_plan(sweep, await stack.enter_async_context(simulated_model(plan.job.cells)))
        episodes = Episodes(sweep, plan)
        await stack.enter_async_context(episodes.running())
        served = OpenEnvRoutes(episodes).routes(lambda: feed.stats.stopped if feed else None)
        if feed:
            routes = FeedRoutes(await stack.enter_async_context(feed), ack_timeout)
            stack.callback(routes.close)
            served += routes.routes()
        else:
            cautions = [
                f"{cell.suite} {_CAUTIONS[cell.training]}" for cell in plan.manifest.cells if cell.training in _CAUTIONS
            ]
            for notice in (*plan.notices, *cautions):
                structlog.get_logger().info(notice)

        for prefix in {"", root}:
            app.add_routes(web.route(one.method, prefix + one.path, one.handler) for one in served)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=_SHUTDOWN_S)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise InputError(
                f"cannot listen on {host}, port {port}: {error.strerror}. Choose another --port."
            ) from None
        yield str(URL.build(scheme="http", host=host, port=runner.addresses[0][1], path=root))
