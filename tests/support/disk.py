"""Databases and folders for suites, and tools that do anything to them."""

import os
import sqlite3
from contextlib import closing

from rollmill_envs.disk.files import walk


def make_database(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(f"PRAGMA synchronous = OFF; {script}")
    return path


def make_folder(path, files):
    path.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def everything_in(folder):
    return {
        name: (status.st_mode, status.st_mtime_ns, (folder / name).is_file() and (folder / name).read_bytes())
        for name, status in walk(folder, own=False)
    }


def sql(db, statement: str):
    return db["shop"].execute(statement)


def python(db, code: str):
    """The code may set `result`."""
    names = {"db": db, "os": os, "result": "ok"} | {name: db[name] for name in ("repo", "shop") if name in code}
    exec(code, names)
    return names["result"]


def where(items):
    return [(item.table, item.key, item.field, item.kind) for item in items]
