"""The images that a run's stored messages name."""

import re
from base64 import b64encode
from collections.abc import Iterable, Iterator
from typing import Any

from rollmill.store.reader import StoredRun
from rollmill_envs.digest import digest
from rollmill_envs.errors import InputError
from rollmill_envs.images import MEDIA_TYPES, NAME

_IN_JSON = re.compile(rf'("image_url": ?{{"url": ?")({NAME})')


def reference_in(part: Any) -> str | None:
    """The stored image that one part of a message's content names, such as `images/<digest>.png`."""
    match part:
        case {"type": "image_url", "image_url": {"url": str(url)}} if re.fullmatch(NAME, url):
            return url
    return None


def read_image(run: StoredRun, reference: str) -> tuple[bytes, str]:
    """The bytes and the media type. Any text may be given: it reads nothing but an intact image of this run."""
    if not re.fullmatch(NAME, reference):
        raise InputError(f"{reference[:100]!r} does not name a stored image")
    try:
        data = run.folder.read(reference)
    except OSError as error:
        raise InputError(f"cannot read {reference} of {run.location}: {error.strerror or error}") from None
    key, suffix = reference.removeprefix("images/").split(".")
    if digest(data) != key:
        raise InputError(f"{reference} of {run.location} is damaged")
    return data, MEDIA_TYPES[suffix]


def with_data_urls(run: StoredRun, documents: Iterable[str]) -> Iterator[str]:
    """JSON that holds stored messages, with each image spelled out so that it stands without the run."""

    def spelled(found: re.Match[str]) -> str:
        data, media_type = read_image(run, found[2])
        return f"{found[1]}data:{media_type};base64,{b64encode(data).decode()}"

    has_images = bool(run.folder.names("images"))
    return (_IN_JSON.sub(spelled, text) if has_images else text for text in documents)
