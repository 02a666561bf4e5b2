"""Messages that hold images, in OpenAI chat form.

Agents and clients see an image as a `data:` URL. Everywhere else its `url` is its name, so records, digests and the
secret filter never meet its bytes, and only a request spells it out.
"""

import binascii
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

from rollmill_envs.errors import ImageError
from rollmill_envs.images import NAME, Content, Image
from rollmill_envs.protocol import Message

Parts = list[dict[str, Any]]

_IMAGE_TYPES = ("image_url", "input_image", "image")
_DATA_URL = re.compile(r"data:[^,]{0,100};base64,")
_MENTION = re.compile(rf"\[({NAME})\]")


class Shown:
    """An image and its encodings. They are made once for all trials, and go when the last of those ends."""

    def __init__(self, image: Image) -> None:
        self.image = image

    @cached_property
    def base64(self) -> bytes:
        return binascii.b2a_base64(self.image.data, newline=False)

    @cached_property
    def url(self) -> str:
        url = f"data:{self.image.media_type};base64,{self.base64.decode()}"
        _shown[url] = self
        return url


_shown: WeakValueDictionary[str, Shown] = WeakValueDictionary()
"""By name, and by each text that has spelled it out."""


class ImagePart(dict[str, Any]):
    """A part of a message's content that names an image, and keeps it in memory."""

    __slots__ = ("shown",)
    shown: Shown

    @property
    def image(self) -> Image:
        return self.shown.image

    def __deepcopy__(self, memo: object) -> "ImagePart":
        return _part(self.shown, self["image_url"].get("detail"))


def _part(shown: Shown, detail: Any = None) -> ImagePart:
    source = {"url": shown.image.name} | ({"detail": str(detail)} if detail and detail != "auto" else {})
    part = ImagePart(type="image_url", image_url=source)
    part.shown = shown
    return part


def _showing(image: Image) -> Shown:
    return _shown.get(image.name) or _shown.setdefault(image.name, Shown(image))


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def is_image(part: Any) -> bool:
    return isinstance(part, Image) or (isinstance(part, Mapping) and part.get("type") in _IMAGE_TYPES)


def image_part(given: Image | Mapping[str, Any]) -> ImagePart:
    """From an `Image`, or a part in the form of any of the three APIs."""
    match given:
        case Image():
            return _part(_showing(given))
        case {"image_url": {"url": str(url)} as source}:
            return _part(_at(url), source.get("detail"))
        case {"image_url": str(url)} | {"source": {"type": "url", "url": str(url)}}:
            return _part(_at(url), given.get("detail"))
        case {"source": {"type": "base64", "data": str(data)}}:
            return _part(_decoded(data, 0))
    raise ImageError("An image part must hold the image itself, as base64. A provider's files cannot be used.")


def _at(url: str) -> Shown:
    if shown := _shown.get(url):
        return shown
    if header := _DATA_URL.match(url):
        return _decoded(url, header.end())
    raise ImageError("An image's URL must be a base64 `data:` URL. What any other leads to could not be recorded.")


def _decoded(text: str, start: int) -> Shown:
    if (shown := _shown.get(text)) is None:
        shown = _showing(from_base64(text[start:]))
        if text != shown.url:  # a conversation is sent again and again, and is decoded once
            _shown[text] = shown
    return shown


def from_base64(text: str) -> Image:
    try:
        return Image(binascii.a2b_base64(text))
    except ValueError as error:
        raise ImageError(f"An image is not valid base64: {error}.") from None


def as_content(given: Content | Sequence[Any]) -> str | Parts:
    """Text as it is, and anything else as parts in which images are named."""
    if isinstance(given, str):
        return given
    items: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(one, str | Image | dict) for one in items) or isinstance(given, dict):
        raise TypeError(f"A message's content must be text, an Image, or a list of both, not {given!r:.200}.")
    return [image_part(one) if is_image(one) else text_part(one) if isinstance(one, str) else one for one in items]


def with_names(messages: Sequence[Message]) -> Sequence[Message]:
    """Messages as they are recorded, from messages that may hold images in any form."""
    for message in messages:
        if type(content := message.get("content")) is not str and content is not None:
            return list(map(_with_names, messages))
    return messages


def _with_names(message: Message) -> Message:
    if not isinstance(content := message.get("content"), list | tuple | Image):
        return message
    parts = as_content(content)
    if message["role"] not in ("user", "tool") and images_in(parts):
        raise ImageError(f"Only user and tool messages can hold an image, not {message['role']} messages.")
    return {**message, "content": parts}


def with_urls(message: Message) -> Message:
    """A recorded message as an agent sees it."""
    if not images_in(content := message.get("content")):
        return message
    parts = [
        {"type": "image_url", "image_url": part["image_url"] | {"url": part.shown.url}}
        if type(part) is ImagePart
        else dict(part)
        for part in content or ()
    ]
    return {**message, "content": parts}


def images_in(content: Any) -> list[ImagePart]:
    return [part for part in content if type(part) is ImagePart] if type(content) is list else []


def as_text(content: Any) -> str:
    """For where only text can go. An image is mentioned by its name."""
    if not isinstance(content, list):
        return str(content or "")
    return "\n".join(f"[{part['image_url']['url']}]" if "image_url" in part else part["text"] for part in content)


def with_mentions_shown(messages: list[Message], images: list[ImagePart]) -> list[Message]:
    """A system message can hold no image, so those that only it mentions open the first user message."""
    shown = [m | {"content": with_mentioned(m["content"], images)} if m["role"] == "user" else m for m in messages]
    system = "".join(as_text(one["content"]) for one in shown if one["role"] == "system")
    placed = {part.image for one in shown for part in images_in(one.get("content"))}
    left = [part for part in images if part.image not in placed and as_text([part]) in system]
    if not left:
        return shown
    parts = [one for part in left for one in (text_part(f"{as_text([part])}:"), part)]
    for at, one in enumerate(shown):
        if one["role"] == "user":
            shown[at] = one | {"content": parts + _as_parts(one["content"])}
            return shown
    return [*shown, {"role": "user", "content": parts}]


def _as_parts(content: str | Parts) -> Parts:
    return [text_part(content)] if isinstance(content, str) else content


def with_mentioned(content: str | Parts, images: Iterable[ImagePart]) -> str | Parts:
    """Undo `as_text` for these images."""
    known = {part.image.name: part for part in images}

    def split(text: str) -> Iterator[dict[str, Any]]:
        start = 0
        for found in _MENTION.finditer(text):
            if found[1] in known:
                yield from (text_part(text[start : found.start()].removesuffix("\n")), known[found[1]])
                start = found.end() + text.startswith("\n", found.end())
        yield text_part(text[start:])

    given = _as_parts(content)
    parts = [new for part in given for new in (split(part["text"]) if "text" in part else [part])]
    return [part for part in parts if part.get("text") != ""] if len(parts) > len(given) else content
