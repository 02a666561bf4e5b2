"""JSON for requests and replies. Half a surrogate pair, which UTF-8 cannot hold, becomes U+FFFD."""

import json
from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec
import orjson

T = TypeVar("T")
Pieces = list[bytes | str]
"""JSON in parts. A text stands for its encoding, and holds no half of a surrogate pair."""

_encode = msgspec.json.Encoder(enc_hook=dict).encode


def mend(value: T) -> T:
    """Join the surrogate pairs in plain data, and replace lone halves."""
    text = json.dumps(value, ensure_ascii=False, default=dict)
    mended: T = json.loads(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
    return mended


def encode(value: Any) -> bytes:
    try:
        return _encode(value)
    except UnicodeEncodeError:
        return _encode(mend(value))


def as_bytes(pieces: Sequence[bytes | str]) -> list[bytes]:
    return [_encode(piece) if isinstance(piece, str) else piece for piece in pieces]


def members(fields: dict[str, Any]) -> bytes:
    """Encode fields to follow others inside a JSON object."""
    return b"," + encode(fields)[1:-1] if fields else b""


def decode_loosely(data: bytes) -> Any:
    """Decode what strict JSON forbids but servers send: NaN, and characters split between events."""
    return json.loads(data.decode(errors="replace"), strict=False)


def is_json_object(text: str) -> bool:
    try:
        return type(orjson.loads(text)) is dict
    except orjson.JSONDecodeError:
        return False


def parse_arguments(text: str) -> dict[str, Any] | None:
    """None unless the text is a JSON object. Empty text means no arguments."""
    try:
        arguments = msgspec.json.decode(text.strip() or "{}")
    except (ValueError, RecursionError):
        return None
    return arguments if isinstance(arguments, dict) else None
