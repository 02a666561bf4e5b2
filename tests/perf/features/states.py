"""State that is not tables, and images. Each is measured by trials, by its size and by how much of it changes."""

import json
import shutil

from tests.perf.features import depot, warehouse
from tests.perf.features.bench import Row, Unavailable
from tests.perf.features.running import shaped, warehouse_sweep
from tests.support.disk import make_database, make_folder


def database(location, pallets):
    numbers = f"WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n LIMIT {pallets})"
    script = f"""CREATE TABLE pallets (id INTEGER PRIMARY KEY, bay, note); CREATE INDEX by_bay ON pallets (bay);
        CREATE TABLE moves (pallet, bay);
        {numbers} INSERT INTO pallets SELECT i, 'A0', printf('%0100d', i * 7919) FROM n"""
    return make_database(location, script)


def files(location, pallets):
    return make_folder(
        location, {f"{n // 50}/{n}.txt": json.dumps(warehouse.pallet(n), indent=2) for n in range(pallets)}
    )


async def measure(bench, kind, *, trials=10, pallets=50, turns=4, writes=1):
    if kind == "sandbox" and not shutil.which("bwrap"):
        raise Unavailable("needs bubblewrap")
    suite = {"use": depot.__file__, "kind": kind}
    if make := {"sqlite": database, "folder": files, "sandbox": files}.get(kind):
        suite["path"] = str(make(bench.folder / "depot", max(pallets, turns * writes)))
    shape = {"tasks": min(trials, 10), "repeats": max(trials // 10, 1), "turns": turns, "writes": writes}
    return await shaped(bench, suite=suite, run={"concurrency": 16}, **shape)


async def wrong_change(bench, kind, path, writes):
    """One trial, in which every write is wrong."""
    suite, careless = {"use": depot.__file__, "kind": kind, "path": str(path)}, {"agent.model": ["careless"]}
    async with warehouse_sweep(tasks=1, turns=1, writes=writes, suite=suite, matrix=careless) as sweep:
        return await bench.run(sweep, trials=1, passes=0)


async def wrong_rows(bench, rows):
    return await wrong_change(bench, "sqlite", database(bench.folder / "depot", rows), rows)


async def wrong_file(bench, lines):
    folder = make_folder(bench.folder / "depot", {"ledger.txt": depot.ledger(lines // 2, "A0")})
    return await wrong_change(bench, "file", folder, lines // 2)


def row(kind, size, unit, option="trials", **fixed):
    return Row(size, unit, lambda bench, size: measure(bench, kind, **{option: size}, **fixed))


ROWS = {
    "sqlite": row("sqlite", 50, "trials", pallets=1000),
    "sqlite-large": row("sqlite", 20_000, "rows", "pallets"),
    "sqlite-large-change": row("sqlite", 2000, "rows", "writes", trials=2, turns=1),
    "sqlite-wrong-change": Row(500, "rows", wrong_rows),
    "folder": row("folder", 20, "trials"),
    "folder-large": row("folder", 200, "files", "pallets", trials=4),
    "folder-large-change": row("folder", 100, "files", "writes", trials=2, turns=1),
    "sandbox": row("sandbox", 10, "trials"),
    "sandbox-large": row("sandbox", 200, "files", "pallets", trials=4),
    "sandbox-large-change": row("sandbox", 100, "files", "writes", trials=2, turns=1),
    "resources": row("resources", 100, "trials"),
    "images": row("images", 20, "trials"),
    "images-long-episode": row("images", 10, "turns", "turns", trials=2),
}
