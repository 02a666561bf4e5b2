"""Images in requests. A dialect leaves a gap for each, which the chat fills with the base64 that trials share."""

from collections.abc import Callable
from typing import Any

from msgspec import Raw

from rollmill_envs.content import ImagePart, Parts, as_text, text_part
from rollmill_envs.protocol import Message

IMAGE_DATA = b"\0"
"""The gap. JSON never has this byte."""
BASE64_GAP = Raw(b'"%b"' % IMAGE_DATA)


def url_gap(part: ImagePart) -> Raw:
    return Raw(b'"data:%b;base64,%b"' % (part.image.media_type.encode(), IMAGE_DATA))


def written(content: Parts, image: Callable[[ImagePart], dict[str, Any]], text_type: str = "text") -> Parts:
    """The parts in an API's form, without the blank texts that some refuse."""
    kept = (part for part in content if part.get("type") != "text" or part["text"].strip())
    return [
        image(part) if type(part) is ImagePart else part | {"type": text_type} if part.get("type") == "text" else part
        for part in kept
    ]


def without_images(result: Message) -> tuple[Message, Parts]:
    """A tool's result as text, and the parts that show its images."""
    parts: Parts = []
    moved: Parts = []
    for part in result["content"]:
        if type(part) is ImagePart:
            moved += [text_part(f"[{part.image.label}], from the tool results above:"), part]
            parts.append(text_part(f"[{part.image.label} follows the results]"))
        else:
            parts.append(part)
    return {**result, "content": as_text(parts)}, moved
