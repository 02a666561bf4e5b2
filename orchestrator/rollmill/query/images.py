"""The images that a run's stored messages name."""

import re
from typing import Any

from rollmill.store.reader import StoredRun
from rollmill_envs.digest import digest
from rollmill_envs.errors import InputError
from rollmill_envs.images import MEDIA_TYPES

_REFERENCE = re.compile(rf"images/([0-9a-f]{{32}})\.({'|'.join(MEDIA_TYPES)})")


def reference_in(part: Any) -> str | None:
    """The stored image that one part of a message's content names, such as `images/<digest>.png`."""
    match part:
        case {"type": "image_url", "image_url": {"url": str(url)}} if _REFERENCE.fullmatch(url):
            return url
    return None


def read_image(run: StoredRun, reference: str) -> tuple[bytes, str]:
    """The bytes and the media type. Any text may be given: it reads nothing but an intact image of this run."""
    if not (found := _REFERENCE.fullmatch(reference)):
        raise InputError(f"{reference[:100]!r} does not name a stored image")
    try:
        data = run.folder.read(reference)
    except OSError as error:
        raise InputError(f"cannot read {reference} of {run.location}: {error.strerror or error}") from None
    if digest(data) != found[1]:
        raise InputError(f"{reference} of {run.location} is damaged")
    return data, MEDIA_TYPES[found[2]]
