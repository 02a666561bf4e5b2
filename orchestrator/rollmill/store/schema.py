"""The fixed Arrow schemas, derived from the records that workers hand in."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import pyarrow as pa
from msgspec import inspect

from rollmill_workers.rows import Attempt, ErrorRow, Row

POOL = pa.system_memory_pool()
"""For writing shards. The default pool keeps some 60 MB more."""
_INSTANT = pa.timestamp("us", tz="UTC")
_TITLED = {"json": pa.string(), "instant": _INSTANT}
_PLAIN = {
    inspect.StrType: pa.string(),
    inspect.IntType: pa.int64(),
    inspect.FloatType: pa.float64(),
    inspect.BoolType: pa.bool_(),
    inspect.BytesType: pa.binary(),
    inspect.ListType: pa.list_(pa.field("element", pa.string())),
}


def _arrow_type(kind: inspect.Type) -> Any:
    if isinstance(kind, inspect.UnionType):
        return _arrow_type(kind.types[0])
    if isinstance(kind, inspect.Metadata) and kind.extra_json_schema:
        return _TITLED[kind.extra_json_schema["title"]]
    if isinstance(kind, inspect.DictType):
        return pa.map_(pa.string(), _arrow_type(kind.value_type))
    return _PLAIN[type(kind)]


def _schema(record: type[Attempt]) -> Any:
    info = inspect.type_info(record)
    assert isinstance(info, inspect.StructType)
    fields = [pa.field(field.name, _arrow_type(field.type)) for field in info.fields]
    return pa.schema(sorted(fields, key=lambda field: field.name in BULKY))


BULKY = frozenset(
    {"messages", "user_turns", "user_calls", "record", "grade", "timeline", "tokens", "traceback", "output"}
) | {"user_instructions"}
"""Columns of evidence. They come last, and have neither dictionaries nor statistics."""
METRIC_NAMES = "metrics.key_value.key"
"""In a shard. Its statistics say whether there are any metrics."""
TRIALS = _schema(Row)
ERRORS = _schema(ErrorRow)


def to_table(records: Sequence[Attempt], schema: Any) -> Any:
    columns = []
    for field in schema:
        values = list(map(attrgetter(field.name), records))
        if field.type == _INSTANT:
            values = [None if seconds is None else round(seconds * 1e6) for seconds in values]
        try:
            columns.append(pa.array(values, field.type, memory_pool=POOL))
        except OverflowError:  # a server's absurd token count is unknown, and must not cost the shard
            columns.append(pa.array([None if (value or 0) >= 1 << 63 else value for value in values], field.type))
    return pa.Table.from_arrays(columns, schema=schema)
