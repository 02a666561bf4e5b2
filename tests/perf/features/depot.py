"""The warehouse again, with its pallets somewhere other than in tables."""

from contextlib import asynccontextmanager

from rollmill import Folder, Image, Sandbox, Sqlite, Suite, Task, Tool, call
from tests.perf.features.warehouse import MARK, arguments_of
from tests.support.pictures import picture

PHOTO = picture(0, side=180)


def in_database(db, first: int, count: int, bay: str):
    db["depot"].execute("UPDATE pallets SET bay = ? WHERE id >= ? AND id < ?", (bay, first, first + count))
    db["depot"].executemany("INSERT INTO moves VALUES (?, ?)", ((first + n, bay) for n in range(count)))
    return MARK


def in_folder(db, first: int, count: int, bay: str):
    for number in range(first, first + count):
        (db["depot"] / f"{number // 50}/{number}.txt").write_text(f"bay: {bay}\n")
    return MARK


def in_one_file(db, first: int, count: int, bay: str):
    """Every other line changes, so that a diff has the most to do."""
    (db["depot"] / "ledger.txt").write_text(ledger(count, bay))
    return MARK


def ledger(pallets, bay):
    return "".join(f"pallet {number}\nbay: {bay}\n" for number in range(pallets))


async def in_sandbox(db, first: int, count: int, bay: str):
    loop = f"for n in $(seq {first} {first + count - 1}); do echo bay: {bay} > $((n / 50))/$n.txt; done"
    return (await db.sandbox.run(f"{loop} && echo {MARK}")).stdout


async def by_crane(db, first: int, count: int, bay: str):
    db.resources.append(first)
    db["bays"][bay] = {"pallets": list(db.resources)}
    return MARK


def with_photo(db, first: int, count: int, bay: str):
    """No two photos are the same."""
    db["bays"][bay] = {"pallet": first}
    return [MARK, Image(PHOTO + db.rng.randbytes(8))]


@asynccontextmanager
async def crane(task):
    yield []


def suite(kind: str, lists: int, turns: int, writes: int, path: str = ""):
    tool, settings = {
        "sqlite": (in_database, lambda: {"state": {"depot": Sqlite(path)}}),
        "folder": (in_folder, lambda: {"state": {"depot": Folder(path)}}),
        "file": (in_one_file, lambda: {"state": {"depot": Folder(path)}}),
        "sandbox": (in_sandbox, lambda: {"sandbox": Sandbox(files=path)}),
        "resources": (by_crane, lambda: {"state": {"bays": {}}, "resources": crane}),
        "images": (with_photo, lambda: {"state": {"bays": {}}}),
    }[kind]
    solution = [call("move", **arguments_of(turn, writes)) for turn in range(turns)]
    tasks = [Task(id=f"t{n}", prompt=f"Work through list {n}.", solution=solution) for n in range(lists)]
    return Suite("depot", tools=[Tool.from_function(tool, name="move")], tasks=tasks, **settings())
