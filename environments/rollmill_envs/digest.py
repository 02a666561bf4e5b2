"""Content digests, from which every identity in a run derives."""

from hashlib import blake2b
from typing import Any

import msgspec

_canonical = msgspec.json.Encoder(order="deterministic").encode


def digest(value: Any) -> str:
    """32 hex digits for bytes, or for JSON-like data whatever the order of its keys."""
    return blake2b(value if isinstance(value, bytes) else _canonical(value), digest_size=16).hexdigest()
