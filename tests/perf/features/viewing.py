"""`show`, and the viewer's pages, with no browser."""

import re
import shutil
from functools import partial
from html import unescape

import aiohttp

from rollmill.store.reader import StoredRun
from tests.perf.features.bench import Row, expect
from tests.perf.features.replaying import two_trials
from tests.perf.features.states import wrong_file
from tests.perf.features.stored import copied, wide


async def show(bench, trials):
    location = await copied(bench, trials)
    ids = StoredRun(location).trials.to_table(columns=["trial_id"])["trial_id"]
    return await bench.rollmill("show", location, ids[-1].as_py()[:12])


async def show_long(bench, turns):
    async with two_trials(bench, turns) as (location, failed, _):
        return await bench.rollmill("show", location, failed)


async def viewed(bench, runs, browse):
    async def client(url):
        async with aiohttp.ClientSession(raise_for_status=True) as session:

            async def get(page):
                async with session.get(url + page) as response:
                    return await response.text()

            await browse(get)

    return await bench.serve(["view", *runs, "--no-browser"], client)


async def tour(get, *more):
    """The last two pages have trials side by side."""
    text = "".join([await get(page) for page in ("/", "/tasks", "/trials", "/progress", *more)])
    for link in ("/task", "/trial"):
        page = await get(unescape(re.search(rf'href="\.({link}\?[^"]+)"', text)[1]))
        expect("is whether a conversation is shown", "assistant" in page, True)


async def searches(get):
    """To their ends: a phrase that no trial has, one whose words all have, and one that many have."""
    for phrase in ("zebra", "the the", "message"):
        while 'data-refresh="0"' in await get(f"/trials?q={phrase}"):
            pass


async def view(browse, bench, trials, along="repeats"):
    return await viewed(bench, [await copied(bench, trials, along)], browse)


async def view_two_runs(bench, trials, along):
    old = await copied(bench, trials, along)
    return await viewed(bench, [old, shutil.copytree(old, bench.out)], lambda get: tour(get, "/compare"))


async def view_long(bench, turns, strategy=None):
    async with two_trials(bench, turns, strategy) as (location, failed, _):
        return await viewed(bench, [location], lambda get: tour(get, f"/trial?id={failed}&q=pallet"))


async def show_diff(bench, lines):
    await wrong_file(bench, lines)
    (trial_id,) = StoredRun(bench.out).trials.to_table(columns=["trial_id"])["trial_id"].to_pylist()
    usage = await bench.rollmill("show", bench.out, trial_id)
    bench.said("+bay: C1")
    return usage


async def view_diff(bench, lines):
    await wrong_file(bench, lines)
    return await viewed(bench, [bench.out], tour)


ROWS = {
    "show": Row(2000, "trials", show),
    "show-long-trial": Row(50, "turns", show_long),
    "show-file-diff": Row(200, "lines", show_diff),
    "view": Row(2000, "trials", partial(view, tour)),
    "view-many-arms": Row(10, "arms", wide("arms", partial(view, tour))),
    "view-many-tasks": Row(500, "tasks", wide("tasks", partial(view, tour))),
    "view-search": Row(100, "trials", partial(view, searches)),
    "view-two-runs": Row(500, "tasks", wide("tasks", view_two_runs)),
    "view-long-trials": Row(50, "turns", view_long),
    "view-side-calls": Row(30, "turns", partial(view_long, strategy="concurrent")),
    "view-file-diff": Row(200, "lines", view_diff),
}
