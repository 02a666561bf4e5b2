"""The secret filter, applied to what a worker hands in, and undone in the records that come back to it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import msgspec
from msgspec import Struct, structs

from rollmill_envs.secret_filter import hide, hide_reversibly, may_hold_mark, may_hold_secret, restore

_AS_THEY_ARE = frozenset({"trial_id", "suite", "task_id", "arm", "factors", "task_hash", "quota", "tokens"})
"""Rows are matched with the plan by these, and the last two hold no text from a trial."""
_RECORDS = frozenset({"record", "entry"})
"""The other fields that are bytes hold JSON."""

_pack = msgspec.msgpack.Encoder().encode


def pack_without_secrets(message: Any, **unsearched: Any) -> bytes:
    """A report, rows or journal entries as MessagePack. A report's `unsearched` fields are set after the search."""
    data = _pack(message)
    if unsearched:
        return _pack(structs.replace(_hidden(message) if may_hold_secret(data) else message, **unsearched))
    return _pack(_hidden(message)) if may_hold_secret(data) else data


def _hidden(value: Any, field: str = "") -> Any:
    if isinstance(value, Struct):
        names = (name for name in value.__struct_fields__ if name not in _AS_THEY_ARE)
        return structs.replace(value, **{name: _hidden(getattr(value, name), name) for name in names})
    if isinstance(value, list):
        return list(map(_hidden, value))
    if isinstance(value, dict):
        return _changed(value, hide)
    if isinstance(value, bytes) and may_hold_secret(value):
        return _in_record(value, hide_reversibly) if field in _RECORDS else _in_json(value, hide)
    return hide(value) if isinstance(value, str) else value


def restored(entry: bytes, secrets: Mapping[str, str]) -> bytes:
    """A stored record, or one of its events, as it was when it happened."""
    return _in_record(entry, partial(restore, secrets=secrets)) if may_hold_mark(entry) else entry


def _in_record(data: bytes, change: Callable[[str], str]) -> bytes:
    return _pack(_changed(msgspec.msgpack.decode(data), change))


def _in_json(data: bytes, change: Callable[[str], str]) -> bytes:
    return msgspec.json.encode(_changed(msgspec.json.decode(data), change))


def _changed(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, list):
        return [_changed(item, change) for item in value]
    if isinstance(value, dict):
        return {_changed(key, change): _changed(item, change) for key, item in value.items()}
    if isinstance(value, bytes) and value.startswith(b"{"):  # a message that a request spells out
        return _in_json(value, change)
    return change(value) if isinstance(value, str) else value
