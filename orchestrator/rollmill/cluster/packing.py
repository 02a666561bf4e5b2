"""Which files and variables a sweep's workers need."""

import os
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

import structlog

from rollmill.cluster.git_ignore import ignored_by_git
from rollmill.sweep.code import with_imports
from rollmill.sweep.plan import Plan
from rollmill_envs.disk.files import walk
from rollmill_envs.disk.fixture import Fixture
from rollmill_envs.errors import InputError
from rollmill_envs.references import referenced
from rollmill_envs.secret_filter import hide, may_hold_secret
from rollmill_envs.signatures import is_library_file
from rollmill_envs.suite import Suite
from rollmill_tasks.data_home import data_home
from rollmill_tasks.loader import BUILT_IN, SuiteRef
from rollmill_workers.agents.loading import PROGRAM
from rollmill_workers.host.bundle import Bundle, Secrets, stamp
from rollmill_workers.job import AgentRef, Job

MAX_FILES = 50_000
MAX_BYTES = 1 << 30
BESIDE_BYTES = 256 << 20
_GENERATED_SEARCHED = 128
_CODE = (".py", ".sh", ".js", ".mjs", ".sql", ".j2", ".jinja")
_TEXT = (".json", ".jsonl", ".yaml", ".yml", ".toml", ".csv", ".tsv", ".txt", ".md", ".xml", ".html")
_DATA = (".parquet", ".arrow", ".db", ".sqlite", ".sqlite3", ".duckdb", ".npy", ".npz", ".pkl", ".gz", ".xlsx", ".pdf")
_IMAGES = (".png", ".jpg", ".jpeg", ".gif", ".webp")
_NOT_PART = ("pyvenv.cfg", "run.json", "conda-meta")
"""A folder that holds one of these is an environment or a run."""

_log = structlog.get_logger()


def secrets_of(job: Job) -> Secrets:
    """Only those that workers use: a key for a model that this run does not call stays on the driver."""
    servers = [cell.source.options for cell in job.cells if cell.source.use == "mcp"]
    names = [name for options in servers for name in (*(options.get("pass_env") or ()), options.get("token_env"))]
    for cell in job.cells:
        real = [model for model in cell.models if not model.endpoint.simulated]
        requests = [(model.endpoint.base_url, model.endpoint.headers, model.sampling.extra_body) for model in real]
        names += referenced([cell.source.options, cell.strategy.options, requests])
    return Secrets(job.keys, {name: os.environ[name] for name in names if name and name in os.environ})


def bundle_of(plan: Plan, *, remote: bool) -> Bundle:
    """What the suites say they read. For other machines, also the code and data that lie with a user's suite."""
    named = {source for selection in set(plan.selections) for source in selection.suite.info.sources}
    scripts = with_imports(str(file) for file in named if file.suffix == ".py") if remote else ()
    named.update(Path(file) for file in (*plan.agent_sources, *scripts) if not is_library_file(file))
    homes: set[Path] = set()
    sources: list[SuiteRef | AgentRef] = [ref for cell in plan.job.cells for ref in (cell.source, cell.strategy)]
    for source in sources if remote else ():
        if source.use == "mcp":
            if source.options.get("command"):  # the server starts in the task file's folder
                homes.add(Path(source.options["task_file"]).parent)
        elif source.use == PROGRAM:
            homes.add(Path(source.options["folder"]))
        elif isinstance(source.use, str) and source.use not in BUILT_IN:
            if home := source.root or (source.use.endswith(".py") and os.path.dirname(source.use)):
                homes.add(Path(home))
            paths = (value for value in source.options.values() if isinstance(value, str) and value.startswith("/"))
            named.update(Path(path) for path in paths if os.path.isfile(path))
    files: set[str] = set()
    for place in named:
        found = list(islice(_files(place), MAX_FILES + 1))
        if len(found) > MAX_FILES:
            raise InputError(f"{place} has over {MAX_FILES:,} files, too many to send: give the suite its own folder")
        files.update(found)
    fixtures = set(_fixtures(plan) if remote else ())
    exact = dict(sorted(_entries(fixtures)))
    sizes = {file: os.path.getsize(file) for file in files} | {file: os.lstat(file).st_size for file in exact.values()}
    if remote and (size := sum(sizes.values())) > MAX_BYTES:
        raise InputError(
            f"the suites' files take {size >> 20:,} MiB, and at most {MAX_BYTES >> 20:,} are sent to workers. "
            f"Move what they do not need out of their folders, starting with {max(sizes, key=sizes.__getitem__)}"
        )
    for folder in homes:
        files.update(list(_beside(folder, files | exact.keys())))
    listed = sorted(files)
    roots = sorted({str(path) for fixture in fixtures for path in fixture.files})
    return Bundle(listed, stamp(listed, exact.values()), str(data_home()), roots, exact)


def _fixtures(plan: Plan) -> Iterator[Fixture]:
    for selection in set(plan.selections):
        if isinstance(suite := selection.suite, Suite):
            task_ids = islice(selection.task_ids, _GENERATED_SEARCHED if suite.info.generated else None)
            yield from suite.fixtures(task_ids)


def _entries(fixtures: set[Fixture]) -> Iterator[tuple[str, str]]:
    """All that they hold, hidden files too, and where each really lies: a copy must be the same on every node."""
    for path, real, exclude in {(*file, fixture.exclude) for fixture in fixtures for file in fixture.files.items()}:
        yield str(path), str(real)
        yield from ((f"{path}/{name}", f"{real}/{name}") for name, _ in walk(real, own=False, exclude=exclude))


def _beside(home: Path, packed: Collection[str]) -> Iterator[str]:
    """The suite may never read these, so those that do not fit stay behind and the run goes on."""
    found = list(islice(_files(home), MAX_FILES + 1))
    if len(found) > MAX_FILES:
        _log.warning(f"only the first {MAX_FILES:,} files under {home} go to workers: give the suite its own folder")
    wanted = {file for file in found if file not in packed and file.lower().endswith(_CODE + _TEXT + _DATA + _IMAGES)}
    if ignored := ignored_by_git(wanted, home):
        wanted -= ignored
        _log.warning(
            f"files that git ignores, such as {min(ignored)}, do not go to workers: "
            "name those that the suite reads in its options"
        )
    room = BESIDE_BYTES
    for size, file in sorted((os.path.getsize(file), file) for file in wanted if os.access(file, os.R_OK)):
        if size > room:
            _log.warning(
                f"{file} and larger files do not go to workers: name those that the suite reads in its options"
            )
            return
        if _holds_a_secret(Path(file).read_bytes()):
            _log.warning(f"{file} holds a key, so it does not go to workers")
        else:
            room -= size
            yield file


def _holds_a_secret(content: bytes) -> bool:
    return may_hold_secret(content) and hide(text := content.decode(errors="replace")) != text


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
