"""Content digests, from which every identity in a run derives."""

from hashlib import blake2b
from pathlib import Path
from typing import Any

import msgspec

_canonical = msgspec.json.Encoder(order="deterministic").encode


def digest(value: Any) -> str:
    """32 hex digits for bytes, or for JSON-like data whatever the order of its keys."""
    return blake2b(value if isinstance(value, bytes) else _canonical(value), digest_size=16).hexdigest()


def tree_digest(folder: Path, *suffixes: str) -> str:
    """A digest of the files with these suffixes, whichever line ends they were checked out with."""
    files = (path for path in folder.rglob("*") if path.suffix in suffixes)
    return digest(
        {path.relative_to(folder).as_posix(): digest(path.read_bytes().replace(b"\r\n", b"\n")) for path in files}
    )
