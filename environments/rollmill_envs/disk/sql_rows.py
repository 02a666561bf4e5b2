"""Reading a SQLite database as tables of rows: its digest, and how two databases differ."""

import hashlib
import re
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from rollmill_envs.disk.files import unshown
from rollmill_envs.disk.fixture import SCHEMA, Limit
from rollmill_envs.state.edits import Content, Edits, Place
from rollmill_envs.state.values import MISSING

_LONGEST_BLOB, _LONGEST_TEXT = 64, 1 << 20
_TOKEN = re.compile(r"""'(?:''|[^'])*'|"(?:""|[^"])*"|`[^`]*`|\[[^]]*]|--[^\n]*|/\*.*?\*/|\w+|\S""", re.DOTALL)
_EXTERNAL_CONTENT = re.compile(r"""\busing\s+fts\d.*\bcontent\s*=\s*['"`\[]?\w""", re.IGNORECASE | re.DOTALL)
_CONTENTLESS = re.compile(r"""\busing\s+fts5.*\bcontent\s*=\s*(''|"")""", re.IGNORECASE | re.DOTALL)
_SETTINGS = ("user_version", "application_id")


@dataclass(frozen=True)
class _Table:
    source: str
    """Its name, ready for a query."""
    columns: list[str]
    key: list[str]
    """The primary key, if it has one."""
    rowid: str | None
    """A name for the rowid that no column hides."""


class _Key(tuple[Any, ...]):
    __slots__ = ()

    def __str__(self) -> str:
        return ",".join(map(str, self))


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def prepare(connection: sqlite3.Connection) -> None:
    connection.row_factory = None
    connection.text_factory = lambda data: data.decode(errors="backslashreplace")


def _tables(connection: sqlite3.Connection, schema: str) -> dict[str, _Table]:
    """Those that hold data. A virtual table is read as a query sees it, and not by the tables behind it."""
    listed = connection.execute(f"PRAGMA {schema}.table_list").fetchall()
    backed = {name.rpartition("_")[0] for _, name, kind, *_ in listed if kind == "shadow"}
    sql = dict(connection.execute(f"SELECT name, sql FROM {schema}.sqlite_schema WHERE type = 'table'"))
    tables = {}
    for _, name, kind, _, without_rowid, _ in sorted(listed):
        has_own_rows = kind == "table" or (
            kind == "virtual" and name in backed and not _EXTERNAL_CONTENT.search(sql[name])
        )
        if kind == "virtual" and _CONTENTLESS.search(sql[name]):
            tables[name] = _indexed_words(connection, schema, name)
        elif has_own_rows and not name.startswith("sqlite_"):
            columns = connection.execute(f"PRAGMA {schema}.table_info({_quoted(name)})").fetchall()
            names = [column[1] for column in columns]
            key = [column[1] for column in sorted(columns, key=lambda column: column[5]) if column[5]]
            free = [alias for alias in ("rowid", "_rowid_", "oid") if alias not in map(str.lower, names)]
            if not (without_rowid or free):
                raise sqlite3.NotSupportedError(f"the columns of {name} hide its rowid")
            tables[name] = _Table(f"{schema}.{_quoted(name)}", names, key, None if without_rowid else free[0])
    return tables


def _indexed_words(connection: sqlite3.Connection, schema: str, name: str) -> _Table:
    """A full-text table that keeps no text reads as NULLs, so its index stands for it."""
    words, key = _quoted(f"{schema} {name}"), ["doc", "col", "offset", "term"]
    connection.executescript(f"""
        CREATE VIRTUAL TABLE temp.vocabulary USING fts5vocab({schema}, {_quoted(name)}, instance);
        CREATE TEMP TABLE {words} ({", ".join(key)}, PRIMARY KEY ({", ".join(key)})) WITHOUT ROWID;
        INSERT INTO temp.{words} SELECT DISTINCT doc, ifnull(col, ''), ifnull(offset, 0), term FROM temp.vocabulary;
        DROP TABLE temp.vocabulary""")
    return _Table(f"temp.{words}", key, key, None)


def _schema(connection: sqlite3.Connection, schema: str) -> dict[Any, dict[str, Any]]:
    shadows = {name for _, name, kind, *_ in connection.execute(f"PRAGMA {schema}.table_list") if kind == "shadow"}
    rows: dict[Any, dict[str, Any]] = {}
    # A trigger may have a table's name.
    for kind, name, sql in connection.execute(f"SELECT type, name, sql FROM {schema}.sqlite_schema ORDER BY 2, 1"):
        if not name.startswith("sqlite_") and name not in shadows:
            rows[_Key((name, kind)) if name in rows else name] = {"type": kind, "sql": Content(_spelling(sql), sql)}
    for name in _SETTINGS:
        rows[f"PRAGMA {name}"] = {"value": connection.execute(f"PRAGMA {schema}.{name}").fetchone()[0]}
    return rows


def _spelling(sql: str) -> str:
    """Without layout, comments, capitals and the quoting of names."""
    tokens = (token for token in _TOKEN.findall(sql) if not token.startswith(("--", "/*")))
    return " ".join(token if token[0] == "'" else token.strip('"`[]').lower() for token in tokens)


def digest_of(connection: sqlite3.Connection) -> str:
    """Of the schema and the rows. The file's bytes also depend on its history and on the version of SQLite."""
    schema = [[key, row["sql"].compared if "sql" in row else row] for key, row in _schema(connection, "main").items()]
    hashed = hashlib.sha256(ascii(schema).encode())
    queries = [
        f"SELECT {_selected(table)} FROM {table.source} a ORDER BY {table.rowid or ', '.join(map(_quoted, table.key))}"
        for table in _tables(connection, "main").values()
    ]
    if connection.execute("SELECT 1 FROM sqlite_schema WHERE name = 'sqlite_sequence'").fetchone():
        queries.append("SELECT name, seq FROM sqlite_sequence ORDER BY name")
    connection.text_factory = bytearray  # Quicker than decoding, and unlike a blob's bytes.
    for query in queries:
        rows = connection.execute(query)
        while batch := rows.fetchmany(64):
            hashed.update(ascii(batch).encode())
        hashed.update(b";")
    return hashed.hexdigest()


def changes(connection: sqlite3.Connection, name: str, limit: Limit) -> dict[Place, Edits]:
    """From the attached database `old` to `main`."""
    found = {(name, SCHEMA): Edits(_paired(_schema(connection, "old"), _schema(connection, "main")), "primary")}
    old, new = _tables(connection, "old"), _tables(connection, "main")
    for table in old | new:
        before, after = old.get(table), new.get(table)
        has_key = bool((old | new)[table].key)
        # A table that was rebuilt with the same columns may list rows that turn out to be unchanged.
        rebuilt = before and after and set(before.columns) == set(after.columns) and not _comparable(before, after)
        most = None if rebuilt else limit((name, table), has_key)
        removed = dict(islice(_unmatched(connection, before, after), most))
        added = dict(islice(_unmatched(connection, after, before), most))
        complete = most not in (len(removed), len(added))
        if not has_key and complete:
            added = _cancel_moves(removed, added)
        found[name, table] = Edits(_paired(removed, added), "primary" if has_key else "rowid", complete)
    return {place: edits for place, edits in found.items() if edits.rows or not edits.complete}


def _cancel_moves(removed: dict[Any, Any], added: dict[Any, Any]) -> dict[Any, Any]:
    """A row that only has another rowid, as after VACUUM, is taken out of `removed` and left out of the result."""
    places, taken = defaultdict(list), set(removed)
    for key, row in removed.items():
        places[frozenset(row.items())].append(key)
    new = {}
    for key, row in added.items():
        if earlier := places.get(frozenset(row.items())):
            del removed[earlier.pop()]
        else:
            new[key] = row
    return {f"{key} (new)" if key in taken and key not in removed else key: row for key, row in new.items()}


def _comparable(one: _Table, other: _Table) -> bool:
    return (set(one.columns), one.key, one.rowid) == (set(other.columns), other.key, other.rowid)


def _paired(before: dict[Any, Any], after: dict[Any, Any]) -> dict[Any, tuple[Any, Any]]:
    pairs = ((key, (before.get(key, MISSING), after.get(key, MISSING))) for key in before | after)
    return {key: sides for key, sides in pairs if sides[0] != sides[1]}


def _selected(table: _Table) -> str:
    return ", ".join([f"a.{table.rowid}" if table.rowid else "NULL", *(f"a.{_quoted(name)}" for name in table.columns)])


def _unmatched(
    connection: sqlite3.Connection, table: _Table | None, other: _Table | None
) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The keys and rows of `table` that `other` may not have exactly."""
    if table is None:
        return
    query = f"SELECT {_selected(table)} FROM {table.source} a"
    if other and _comparable(table, other):
        # By rowid first, which is quicker, and finds rows whose key is NULL.
        both = {"by_rowid": [table.rowid] if table.rowid else [], "by_key": list(map(_quoted, table.key))}
        ways = {b: way for b, way in both.items() if way}
        for b, way in ways.items():
            # `+` and BINARY keep a column's type and collation from making unlike values equal.
            alike = [f"+{b}.{name} IS +a.{name} COLLATE BINARY" for name in map(_quoted, table.columns)]
            # NOT EXISTS takes twice as long: it opens the other table again for each row.
            query += f" LEFT JOIN {other.source} {b} ON {_all([*(f'{b}.{name} = a.{name}' for name in way), *alike])}"
        query += " WHERE " + " AND ".join(f"{b}.{way[0]} IS NULL" for b, way in ways.items())
    for rowid, *values in connection.execute(query):
        row = dict(zip(table.columns, map(_value, values), strict=True))
        key = [row[name] for name in table.key]
        if None in key:  # SQLite lets a primary key hold NULL, any number of times.
            key.append(f"rowid {rowid}")
        yield rowid if not key else key[0] if len(key) == 1 else _Key(key), row


def _all(conditions: list[str]) -> str:
    """As a balanced tree, since SQLite limits an expression's depth."""
    half = len(conditions) // 2
    return f"({_all(conditions[:half])} AND {_all(conditions[half:])})" if half else conditions[0]


def _value(value: Any) -> Any:
    if type(value) is str and len(value) > _LONGEST_TEXT:
        return unshown(f"{hashlib.sha256(data := value.encode()).hexdigest()} text", len(data))
    if type(value) is not bytes:
        return value
    if len(value) <= _LONGEST_BLOB:
        return Content(literal := f"x'{value.hex()}'", literal)
    return unshown(hashlib.sha256(value).hexdigest(), len(value))
