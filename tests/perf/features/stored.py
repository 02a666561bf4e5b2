"""Commands that read a run, and `audit`. The runs are simulated, of the office suite unless a format needs another."""

import shutil
from functools import partial
from random import Random

from msgspec.structs import replace

from rollmill.interchange.exporting import Export
from rollmill.store.reader import StoredRun
from rollmill.store.writer import write_run
from rollmill_envs.digest import digest
from rollmill_workers import rows
from tests.perf.features.bench import Row, expect, simulating, sweep_for
from tests.perf.features.running import tau2_suite

TASKS, ARMS = 25, 2
BLOCK = TASKS * ARMS
OFFICE = {"use": "office", "split": "train", "limit": TASKS}
MATRIX = {"agent.temperature": [0, 1]}
PLAYED_REPEATS = 2
PLAYED = PLAYED_REPEATS * BLOCK
JSON_COLUMNS = ("messages", "user_turns", "grade", "timeline")


async def played(bench, trials, suite=OFFICE):
    """A run whose every trial was really played."""
    location = bench.inputs / f"played-{suite['use']}-{trials}"
    if not location.exists():
        async with simulating(suite) as url:
            sweep = sweep_for(suite, url, repeats=trials // BLOCK, matrix=MATRIX)
            await bench.run(sweep, trials=trials, out=location)
    return location


async def copied(bench, trials, along="repeats", suite=OFFICE):
    """A larger run, whose further repeats, arms or tasks are copies of played ones."""
    location = bench.inputs / f"copied-{suite['use']}-{along}-{trials}"
    if not location.exists():
        source = StoredRun(await played(bench, PLAYED, suite))
        originals = list(rows_of(source))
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
    trial_id = digest([row.trial_id, copy])
    draw = Random(trial_id).random
    labels = {
        "metrics": {"helpful": draw(), "brief": draw()},
        "metadata": {"team": f"team-{copy * (along == 'tasks')}"},
    }
    return replace(row, trial_id=trial_id, **labels, **changes[along])


def rows_of(run):
    for columns in run.trials.to_table().to_pylist(maps_as_pydicts="strict"):
        evidence = {name: columns[name] and columns[name].encode() for name in JSON_COLUMNS}
        yield rows.Row(**columns | evidence | {"started_at": columns["started_at"].timestamp()})


async def audit(bench, tasks):
    return await bench.rollmill("audit", "office", "--set", "split=train", "--set", f"limit={tasks}")


async def exportable(to, bench, trials, along="repeats"):
    return await copied(
        bench, trials, along, tau2_suite("telecom") | {"limit": TASKS} if to == "tau2-bench" else OFFICE
    )


async def export(to, bench, trials, along="repeats"):
    return await bench.rollmill("export", await exportable(to, bench, trials, along), "--to", to, "--out", bench.out)


async def import_(source, bench, trials):
    files = Export(StoredRun(await exportable(source, bench, trials)), source).save(bench.folder / "files")
    usage = await bench.rollmill("import", *files, "--out", bench.out)
    bench.check(trials)
    return usage


async def read(command, arguments, bench, trials, along="repeats"):
    return await bench.rollmill(command, await copied(bench, trials, along), *arguments)


def wide(along, measure):
    """A row whose size counts arms or tasks, where `measure` takes a number of trials."""
    trials_each = PLAYED // {"arms": ARMS, "tasks": TASKS}[along]
    return lambda bench, size: measure(bench, size * trials_each, along)


async def figures(bench, trials, along):
    usage = await read("report", ["--figures", bench.out], bench, trials, along)
    expect("is whether there are figures", any(bench.out.iterdir()), True)
    return usage


async def compare(bench, trials, along="repeats"):
    old = await copied(bench, trials, along)
    return await bench.rollmill("compare", old, shutil.copytree(old, bench.out), "--fail-on", "worse")


async def many_metrics(bench, names):
    source = StoredRun(await played(bench, PLAYED))
    draw = Random(0).random
    scored = (replace(row, metrics={f"m{n}": draw() for n in range(names)}) for row in rows_of(source))
    write_run(bench.out, source.manifest, scored)
    return await bench.rollmill("report", bench.out)


async def from_python(bench, trials):
    old = await copied(bench, trials)
    usage = await bench.python(ANALYST, old, shutil.copytree(old, bench.out))
    bench.said(f"{trials:,} of {trials:,} trials scored")
    return usage


ANALYST = """
import sys, rollmill
old, new = map(rollmill.open, sys.argv[1:])
print(old, old.report(by="domain").to_dict(), old.compare(new), old.trials.to_table(columns=["reward"]))
"""
FORMATS = ("tau-bench", "tau2-bench", "thinkingbox", "automationbench", "jsonl")
QUERY = "SELECT arm, domain, avg(reward), sum(length(messages)) FROM trials GROUP BY ALL"
report = partial(read, "report", [])
ROWS = {
    "audit": Row(50, "tasks", audit),
    **{f"import-{name}": Row(500, "trials", partial(import_, name)) for name in FORMATS},
    **{f"export-{name}": Row(500, "trials", partial(export, name)) for name in (*FORMATS, "sft", "preference")},
    "export-many-arms": Row(10, "arms", wide("arms", partial(export, "tau-bench"))),
    "report": Row(2000, "trials", report),
    "report-html": Row(2000, "trials", partial(read, "report", ["--format", "html"])),
    "report-many-arms": Row(10, "arms", wide("arms", report)),
    "report-many-tasks": Row(500, "tasks", wide("tasks", report)),
    "report-by-metadata": Row(500, "tasks", wide("tasks", partial(read, "report", ["--by", "metadata.team"]))),
    "report-many-metrics": Row(20, "metrics", many_metrics),
    "report-figures": Row(4, "arms", wide("arms", figures)),
    "report-latex": Row(10, "arms", wide("arms", partial(read, "report", ["--format", "latex"]))),
    "compare": Row(2000, "trials", compare),
    "compare-many-arms": Row(10, "arms", wide("arms", compare)),
    "compare-many-tasks": Row(500, "tasks", wide("tasks", compare)),
    "python-read": Row(2000, "trials", from_python),
    "sql": Row(2000, "trials", partial(read, "sql", [QUERY])),
    "status": Row(2000, "trials", partial(read, "status", [])),
}
