"""How long the viewer's pages take on a large run: python -m tests.perf.viewer [TRIALS] [--repeats N] [--run RUN].

Each page is asked for once, after the first. Times include Chromium's loading and layout where it is on PATH.
"""

import argparse
import subprocess
import sys
import time
from contextlib import ExitStack
from tempfile import TemporaryDirectory
from urllib.request import urlopen

import psutil

from rollmill.reducer.html.rendering import link
from rollmill.store.reader import StoredRun
from tests.perf.report import write_large_run
from tests.support.browser import CHROMIUM, launch


def pages(location):
    run = StoredRun(location)
    arms = [cell.arm for cell in run.manifest.cells]
    task = run.trials.head(1, columns=["task_id"])["task_id"][0].as_py()
    return {
        "overview again": "/",
        "overview, sorted": link("/", scores="-pass@1"),
        "overview with another baseline": link("/", baseline=arms[-1]),
        "grid": "/tasks",
        "grid by flakiness, far page": link("/tasks", sort="flakiness", page=40),
        "grid of two arms": link("/tasks", arm=arms[:2], sort="lost"),
        "grid with a search": link("/tasks", q="refund"),
        "trials": "/trials",
        "trials by wrong field": link("/trials", field="orders.status", page=500),
        "trials by cost": link("/trials", sort="-cost"),
        "trials by metric and metadata": link("/trials", **{"metrics.helpful": ">0.5", "metadata.tier": "a"}),
        "trials with a search": link("/trials", q="my order"),
        "trials with a fruitless search": link("/trials", q="zebra"),
        "failed trial": link("/trial", task=task),
        "five arms side by side": link("/task", task=task, arm=arms[:5]),
        "progress": "/progress",
    }


def loader(stack):
    if not CHROMIUM:
        return lambda url: urlopen(url).read()
    from playwright.sync_api import sync_playwright

    page = launch(stack.enter_context(sync_playwright())).new_page()

    def load(url):
        assert page.goto(url, timeout=120_000).ok

    return load


def cpu_of_children():
    """The server's and the browser's together."""
    return sum(sum(child.cpu_times()[:4]) for child in psutil.Process().children(recursive=True))


def measure(location, stack):
    load, addresses = loader(stack), pages(location)
    command = [sys.executable, "-m", "rollmill", "view", location, "--port", "0"]
    started, used = time.perf_counter(), cpu_of_children()
    server = stack.enter_context(psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True))
    stack.callback(server.terminate)
    url = server.stdout.readline().strip()
    for name, address in {"start and first page": "/", **addresses}.items():
        load(url + address.removeprefix("."))
        print(f"{name:32} {time.perf_counter() - started:6.2f} s wall {cpu_of_children() - used:6.2f} s CPU")
        load(url + "/viewer.js")  # Leaves the page, which may go on searching.
        time.sleep(0.5)
        started, used = time.perf_counter(), cpu_of_children()
    print(f"the server holds {server.memory_info().rss / 2**20:.0f} MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", type=int, nargs="?", default=1_000_000)
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--run", help="measure this run instead of a synthetic one")
    options = parser.parse_args()
    with ExitStack() as stack:
        location = options.run or stack.enter_context(TemporaryDirectory())
        if not options.run:
            write_large_run(location, options.trials, options.repeats, labelled=True)
        measure(location, stack)


if __name__ == "__main__":
    main()
