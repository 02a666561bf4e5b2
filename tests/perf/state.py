"""What a database and a folder cost, and a sweep that holds many of them at once.

python -m tests.perf.state                  CPU time of a trial's parts, at 1 MB and at 100 MB
python -m tests.perf.state --live 5000      a sweep whose trials each have both, and wait for one another
"""

import argparse
import asyncio
import json
import random
import tempfile
import time
from itertools import accumulate
from pathlib import Path

import psutil

from rollmill import Ending, Folder, Sqlite, Suite, Task, TrialContext, call
from rollmill_envs.disk.files import walk
from tests.support.counter import Model, family, outcomes, serving, start, write_sweep
from tests.support.disk import everything_in, make_database, make_folder

ROW_BYTES, FILE_BYTES = 200, 20_000
QUIET_S = 5
SUITE = '''
from rollmill import Folder, Sqlite, Suite, Task, call

def add(db, task: str, amount: int) -> list:
    """Add to the total."""
    with open(db["repo"] / "notes", "a") as notes:
        print(amount, file=notes)
    return db["shop"].execute("UPDATE totals SET sum = sum + ? RETURNING sum", (amount,)).fetchone()

state = {"shop": Sqlite("data/shop.db"), "repo": Folder("data/repo")}
suite = Suite("s", state=state, tools=[add], tasks=[Task("t", "t", solution=[call("add", task="", amount=1)] * 3)])
'''


def database(folder, size):
    rows = f"WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT {size // ROW_BYTES})"
    script = f"""CREATE TABLE orders (id INTEGER PRIMARY KEY, status, cents, note);
        {rows} INSERT INTO orders SELECT i, 'paid', i, hex(randomblob({ROW_BYTES // 2 - 12})) FROM n"""

    def write(db):
        db["it"].execute("UPDATE orders SET status = 'refunded' WHERE id = 7")

    return Sqlite(make_database(folder / f"{size}.db", script)), write


def tree(folder, size):
    rng = random.Random(0)
    files = {f"{n // 25}/{n}.txt": rng.randbytes(FILE_BYTES // 2).hex() for n in range(size // FILE_BYTES)}

    def write(db):
        (db["it"] / "0/7.txt").write_text("new")

    return Folder(make_folder(folder / str(size), files)), write


async def costs(fixture, write, repeats):
    """The least of `repeats` for each part, in milliseconds of CPU on all threads."""
    best = {}

    async def timed(name, work):
        started = time.process_time()
        result = await work
        best[name] = min(best.get(name, 1e9), (time.process_time() - started) * 1000)
        return result

    tasks = [
        Task("solution", "Go.", solution=[call("write")]),
        Task("check", "Go.", solution=[call("write")], grade=lambda db: bool(db["it"])),
    ]
    suite = Suite("s", state={"it": fixture}, tools=[write], tasks=tasks)
    await timed("load", asyncio.to_thread(suite.identity))
    for task in ["solution", "check"] * repeats:
        env = suite.open(task, TrialContext(0))
        await env.reset()
        await timed("first use", env.call("write", {}))
        await timed("later call", env.call("write", {}))
        assert (await timed(f"grade by {task}", env.grade(Ending("finished", [])))).passed
        await timed("remove", env.close())
    best["each grader"] = best.pop("grade by check") - best["grade by solution"]
    return best


def table(folder):
    for make in (database, tree):
        for size, repeats in ((10**6, 20), (10**8, 3)):
            parts = asyncio.run(costs(*make(folder, size), repeats))
            print(f"{make.__name__}, {size // 10**6} MB: " + ", ".join(f"{k} {v:.2f} ms" for k, v in parts.items()))


class GatedModel(Model):
    def __init__(self):
        super().__init__()
        self.gate = asyncio.Event()

    async def complete(self, request):
        self.loop = asyncio.get_running_loop()
        if (await request.json())["messages"][-1]["role"] == "tool":
            self.held += 1
            await self.gate.wait()
        return await super().complete(request)


def live(folder, count, workers):
    """Each trial waits after its first call, until all have made theirs or no more come.

    The model holds a connection for each, so `count` must be under `ulimit -n`.
    """
    make_folder(folder / "data/repo", {"notes": ""})
    make_database(
        folder / "data/shop.db", "CREATE TABLE totals (id PRIMARY KEY, sum); INSERT INTO totals VALUES (1, 0)"
    )
    before, scratch = everything_in(folder / "data"), folder / "tmp"
    scratch.mkdir()
    with serving(GatedModel()) as model, (folder / "log").open("w") as log:
        sweep = write_sweep(folder, model, repeats=count, run={"workers": workers, "concurrency": count})
        (folder / "counter.py").write_text(SUITE)
        prelude = f"import os; os.environ['TMPDIR'] = {str(scratch)!r}"
        process = start("run", sweep, "--out", folder / "run", prelude=prelude, stdout=log, stderr=log)
        waiting = None
        while process.poll() is None and model.held < count and not (model.held and model.held == waiting):
            waiting = model.held
            time.sleep(QUIET_S)
        members = [psutil.Process(process.pid), *family(process)]
        peak = {
            "live with copies": len(list(scratch.glob("rollmill-scratch-*/*"))),
            "most descriptors in a process": max(member.num_fds() for member in members),
            "memory of all processes, MB": sum(member.memory_info().rss for member in members) >> 20,
            "disk, MB": sum(status.st_blocks for _, status in walk(scratch, own=False)) >> 11,
        }
        model.loop.call_soon_threadsafe(model.gate.set)
        assert process.wait() == 0, (folder / "log").read_text()
    rows = outcomes(folder / "run")
    for row in rows:
        messages = json.loads(row["messages"])
        added = [json.loads(m["tool_calls"][0]["function"]["arguments"])["amount"] for m in messages[1:-1:2]]
        assert [json.loads(m["content"])[0] for m in messages[2::2]] == list(accumulate(added))
        assert json.loads(row["grade"])["changes"][1]["after"].split() == list(map(str, added))
    assert len(rows) == count and everything_in(folder / "data") == before
    assert not list(scratch.glob("rollmill-scratch-*"))
    print(f"{count:,} trials saw only their own writes and left nothing. At the peak: {peak}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--live", type=int)
    parser.add_argument("--workers", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        live(Path(temporary), options.live, options.workers) if options.live else table(Path(temporary))
