"""Which files a sweep's workers need."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from rollmill.sweep.plan import Plan
from rollmill_envs.errors import InputError
from rollmill_tasks.data_home import data_home
from rollmill_tasks.loader import BUILT_IN
from rollmill_workers.shipment import Packing, stamp

MAX_FILES = 50_000
MAX_BYTES = 1 << 30
_BESIDE = (".py", ".json", ".jsonl", ".yaml", ".yml", ".toml", ".csv", ".tsv", ".txt", ".md", ".sql", ".j2", ".jinja")
_NOT_PART = ("pyvenv.cfg", "run.json", "conda-meta")
"""A folder that holds one of these is an environment or a run."""


def pack_list(plan: Plan, *, remote: bool) -> Packing:
    """What the suites say they read. For other machines, also the code and text that lie with a user's suite."""
    named = {source for selection in set(plan.selections) for source in selection.suite.info.sources}
    homes: set[Path] = set()
    for source in {cell.source for cell in plan.job.cells} if remote else ():
        if isinstance(source.use, str) and source.use not in BUILT_IN:
            if home := source.root or (source.use.endswith(".py") and os.path.dirname(source.use)):
                homes.add(Path(home))
            paths = (value for value in source.options.values() if isinstance(value, str) and value.startswith("/"))
            named.update(Path(path) for path in paths if os.path.isfile(path))
    files: set[str] = set()
    for place in named | homes:
        found = list(islice(_files(place), MAX_FILES + 1))
        if len(found) > MAX_FILES:
            raise InputError(f"{place} has over {MAX_FILES:,} files, too many to send: give the suite its own folder")
        files.update(file for file in found if place in named or file.endswith(_BESIDE))
    if remote and (size := sum(map(os.path.getsize, files))) > MAX_BYTES:
        raise InputError(
            f"the suites' files take {size >> 20:,} MiB, and at most {MAX_BYTES >> 20:,} are sent to workers. "
            f"Move what they do not need out of their folders, starting with {max(files, key=os.path.getsize)}"
        )
    listed = sorted(files)
    return Packing(listed, stamp(listed), str(data_home()))


def _files(place: Path) -> Iterator[str]:
    """Hidden files stay behind: that is where people keep keys."""
    if place.is_file():
        yield str(place)
    for folder, folders, names in os.walk(place):
        if folder != str(place) and any(mark in names or mark in folders for mark in _NOT_PART):
            folders.clear()
            continue
        folders[:] = [name for name in folders if name[0] != "." and name not in ("__pycache__", "node_modules")]
        paths = (os.path.join(folder, name) for name in names if name[0] != ".")
        yield from filter(os.path.isfile, paths)
