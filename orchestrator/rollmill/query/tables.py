"""SQL on a run at one moment. `views.sql` defines what can be queried."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from importlib.resources import files
from tempfile import TemporaryDirectory
from typing import Any

import duckdb
import msgspec
import pyarrow as pa

from rollmill.query.source import Source
from rollmill.store.labels import read_labels
from rollmill.store.manifest import Manifest
from rollmill.store.reader import StoredRun
from rollmill.store.results import TABLES, Table
from rollmill.store.rewinds import read_rewinds
from rollmill.store.schema import BULKY
from rollmill.store.shards import SCHEMAS
from rollmill.terminal import plain
from rollmill_envs.errors import InputError

_BATCH_ROWS = 256
"""Few enough to hold with their transcripts."""
_NO_RESULT = pa.table({})
"""Of a statement such as COPY."""
_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "python_enable_replacements": False,
    # With one thread, a query's rows and sums come in the same order every time. Another thread decodes the shards.
    "threads": 1,
    # DuckDB does not know the tables' sizes, so joins run as they are written and no subquery is held in memory.
    "disabled_optimizers": "join_order,build_side_probe_side,join_filter_pushdown,common_subplan",
}
_LABELS = pa.schema(
    dict.fromkeys(("suite", "stored_arm", "task_id", "domain", "group", "task_hash"), pa.string())
    | {"dropped": pa.bool_(), "metadata": pa.map_(pa.string(), pa.string())}
)
_IDS = """
    SELECT DISTINCT trial_id FROM (SELECT trial_id FROM stored_trials UNION ALL SELECT trial_id FROM stored_errors)
    WHERE starts_with(trial_id, ?) LIMIT 2
"""
_CELLS = pa.schema(
    dict.fromkeys(("suite", "stored_arm", "arm"), pa.string())
    | {"factors": pa.map_(pa.string(), pa.string()), "repeats": pa.int64(), "cell": pa.int32()}
)


class Tables:
    """Every query sees the rows that the run had when this was made. Any thread may query."""

    def __init__(self, run: StoredRun, spill_in: str | None = None) -> None:
        self.run = run
        self._failures: list[BaseException] = []
        self.sources = {table: Source(run, table, self._failures) for table in TABLES}
        labels = pa.Table.from_pylist(msgspec.to_builtins(read_labels(run.folder)), _LABELS)
        self._spill = TemporaryDirectory(dir=spill_in)
        self._database = duckdb.connect(config=_SETTINGS | {"temp_directory": self._spill.name})
        self._database.execute("SET GLOBAL TimeZone = 'UTC'; CREATE SCHEMA source; CREATE SCHEMA numbered; USE source")
        for name, rows in (*self.sources.items(), ("cells", _cells(run.manifest)), ("labels", labels)):
            self._database.from_arrow(rows).create_view(name)
        rewound = [f"(version > {one.version} AND number < {one.repeat})" for one in read_rewinds(run.folder)]
        self._database.execute(f"CREATE MACRO rewound(version, number) AS {' OR '.join(rewound) or 'false'}")
        self._database.execute("USE main")
        self._database.execute((files("rollmill.query") / "views.sql").read_text("utf-8"))

    def rows(self, sql: str, parameters: Sequence[Any] = ()) -> Iterator[dict[str, Any]]:
        for batch in self.batches(sql, parameters):
            yield from batch.to_pylist(maps_as_pydicts="strict")

    def batches(self, sql: str, parameters: Sequence[Any] = (), *, size: int = _BATCH_ROWS) -> Iterator[Any]:
        """Arrow batches of at most `size` rows."""
        with self.reader(sql, parameters, size=size) as reader:
            yield from reader

    @contextmanager
    def reader(self, sql: str, parameters: Sequence[Any] = (), *, size: int = _BATCH_ROWS) -> Iterator[Any]:
        """An Arrow reader, which has the result's schema even if there are no rows."""
        with self._database.cursor() as cursor:
            try:
                cursor.execute("SET enable_progress_bar = false")
                result = cursor.sql(sql, params=parameters)  # `execute` would hold the whole result.
                with _NO_RESULT.to_reader() if result is None else result.to_arrow_reader(size) as reader:
                    yield reader
            except (duckdb.Error, OSError, RuntimeError, pa.ArrowException) as error:
                if self._failures:
                    raise self._failures.pop() from None
                if str(error) == "Query interrupted":  # All that DuckDB leaves of a Ctrl-C.
                    raise KeyboardInterrupt from None
                raise

    def close(self) -> None:
        self._database.close()
        self._spill.cleanup()


def open_tables(run: StoredRun, spill_in: str | None = None) -> closing[Tables]:
    return closing(Tables(run, spill_in))


def find_trial(tables: Tables, start: str) -> str:
    """The one stored id that starts so."""
    found = sorted(row["trial_id"] for row in tables.rows(_IDS, [plain(start.strip().lower())]))
    if not found:
        location = tables.run.location
        raise InputError(
            f"no trial in {location} has an id that starts with {start!r}. `rollmill show RUN` lists some."
        )
    if len(found) > 1:
        raise InputError(f"several ids start with {start!r}, such as {found[0]} and {found[1]}. Give more of it.")
    return str(found[0])


def select_list(table: Table, evidence: Collection[str]) -> str:
    """A table's small columns, and those of its bulky ones that are named."""
    return ", ".join(f'"{name}"' for name in SCHEMAS[table].names if name not in BULKY or name in evidence)


def _cells(manifest: Manifest) -> Any:
    # Feeds and imports number their repeats without a limit.
    limited = manifest.kind not in ("feed", "import")
    cells = [
        msgspec.structs.asdict(cell) | {"cell": index, "repeats": cell.planned_repeats if limited else None}
        for index, cell in enumerate(manifest.cells)
    ]
    return pa.Table.from_pylist(cells, _CELLS)
