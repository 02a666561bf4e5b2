"""Commands that read a run or go on with one, and `audit`. The runs are simulated, of the office suite."""

import re
import shutil
from functools import partial

import aiohttp
from msgspec.structs import replace

from rollmill.interchange.exporting import Export
from rollmill.store.reader import StoredRun
from rollmill.store.writer import write_run
from rollmill_envs.digest import digest
from rollmill_workers import rows
from tests.perf.features.bench import Row, expect, simulating, sweep_for

TASKS, ARMS = 25, 2
BLOCK = TASKS * ARMS
OFFICE = {"use": "office", "split": "train", "limit": TASKS}
MATRIX = {"agent.temperature": [0, 1]}
PLAYED_REPEATS = 2
PLAYED = PLAYED_REPEATS * BLOCK
PAGES = ["/", "/tasks", "/trials", "/trials?q=zebra", "/progress"]
JSON_COLUMNS = ("messages", "user_turns", "grade", "timeline")


async def played(bench, trials):
    """A run whose every trial was really played."""
    location = bench.inputs / f"played-{trials}"
    if not location.exists():
        async with simulating(OFFICE) as url:
            sweep = sweep_for(OFFICE, url, repeats=trials // BLOCK, matrix=MATRIX)
            await bench.run(sweep, trials=trials, out=location)
    return location


async def copied(bench, trials, along="repeats"):
    """A larger run, whose further repeats, arms or tasks are copies of played ones."""
    location = bench.inputs / f"copied-{along}-{trials}"
    if not location.exists():
        source = StoredRun(await played(bench, PLAYED))
        originals = [row_of(columns) for columns in source.trials.to_table().to_pylist(maps_as_pydicts="strict")]
        manifest, copies = source.manifest, range(trials // PLAYED)
        if along == "arms":
            cells = [(copy, cell) for copy in copies for cell in manifest.cells]
            renamed = [replace(cell, **arm_of(cell, n), baseline=cell.baseline and not n) for n, cell in cells]
            manifest.cells = [replace(cell, stored_arm=cell.arm) for cell in renamed]
        else:
            manifest.cells = [replace(cell, **{along: getattr(cell, along) * len(copies)}) for cell in manifest.cells]
        write_run(location, manifest, (copy_of(row, copy, along) for copy in copies for row in originals))
    return location


def arm_of(original, copy):
    return {"arm": f"m{copy},{original.arm}", "factors": original.factors | {"agent.model": f"m{copy}"}}


def copy_of(row, copy, along):
    changes = {
        "repeats": {"repeat": copy * PLAYED_REPEATS + row.repeat},
        "tasks": {"task_id": f"{row.task_id}.{copy}"},
        "arms": arm_of(row, copy),
    }
    return replace(row, trial_id=digest([row.trial_id, copy]), **changes[along])


def row_of(columns):
    evidence = {name: columns[name] and columns[name].encode() for name in JSON_COLUMNS}
    return rows.Row(**columns | evidence | {"started_at": columns["started_at"].timestamp()})


async def resume(bench, trials):
    """One more repeat for a finished run."""
    shutil.copytree(await played(bench, trials), bench.out)
    async with simulating(OFFICE) as url:
        changes = ["--set", f"repeats={trials // BLOCK + 1}", "--set", f"endpoints.mock.base_url={url}"]
        usage = await bench.rollmill("resume", bench.out, *changes)
    bench.check(trials + BLOCK)
    return usage


async def regrade(bench, trials):
    usage = await bench.rollmill("regrade", await played(bench, trials), "--out", bench.out)
    bench.check(trials)
    return usage


async def audit(bench, tasks):
    return await bench.rollmill("audit", "office", "--set", "split=train", "--set", f"limit={tasks}")


async def export(to, bench, trials, along="repeats"):
    return await bench.rollmill("export", await copied(bench, trials, along), "--to", to, "--out", bench.out)


async def import_(source, bench, trials):
    files = Export(StoredRun(await copied(bench, trials)), source).save(bench.folder / "files")
    usage = await bench.rollmill("import", *files, "--out", bench.out)
    bench.check(trials)
    return usage


async def read(command, arguments, bench, trials, along="repeats"):
    return await bench.rollmill(command, await copied(bench, trials, along), *arguments)


def wide(along, measure):
    """A row whose size counts arms or tasks, where `measure` takes a number of trials."""
    trials_each = PLAYED // {"arms": ARMS, "tasks": TASKS}[along]
    return lambda bench, size: measure(bench, size * trials_each, along)


async def show(bench, trials):
    location = await copied(bench, trials)
    ids = StoredRun(location).trials.to_table(columns=["trial_id"])["trial_id"]
    return await bench.rollmill("show", location, ids[-1].as_py()[:12])


async def view(bench, trials, along="repeats"):
    async def browse(url):
        async with aiohttp.ClientSession(raise_for_status=True) as session:

            async def get(page):
                async with session.get(url + page) as response:
                    return await response.text()

            text = "".join([await get(page) for page in PAGES])
            for link in ("/task", "/trial"):
                page = await get(re.search(rf'href="\.({link}\?[^"]+)"', text)[1].replace("&amp;", "&"))
                expect("is whether a conversation is shown", "assistant" in page, True)

    return await bench.serve(["view", await copied(bench, trials, along), "--no-browser"], browse)


FORMATS = ("tau-bench", "thinkingbox", "automationbench")
QUERY = "SELECT arm, domain, avg(reward), sum(length(messages)) FROM trials GROUP BY ALL"
report = partial(read, "report", [])
ROWS = {
    "resume": Row(100, "trials", resume),
    "regrade": Row(100, "trials", regrade),
    "audit": Row(50, "tasks", audit),
    **{f"import-{name}": Row(500, "trials", partial(import_, name)) for name in FORMATS},
    **{
        f"export-{name}": Row(500, "trials", partial(export, name)) for name in (*FORMATS, "jsonl", "sft", "preference")
    },
    "export-many-arms": Row(10, "arms", wide("arms", partial(export, "tau-bench"))),
    "report": Row(2000, "trials", report),
    "report-html": Row(2000, "trials", partial(read, "report", ["--format", "html"])),
    "report-many-arms": Row(10, "arms", wide("arms", report)),
    "report-many-tasks": Row(500, "tasks", wide("tasks", report)),
    "sql": Row(2000, "trials", partial(read, "sql", [QUERY])),
    "status": Row(2000, "trials", partial(read, "status", [])),
    "show": Row(2000, "trials", show),
    "view": Row(2000, "trials", view),
    "view-many-arms": Row(10, "arms", wide("arms", view)),
    "view-many-tasks": Row(500, "tasks", wide("tasks", view)),
}
