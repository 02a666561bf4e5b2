"""`Image`: a picture that a prompt or a tool's result may hold. A process has one object for each picture."""

import os
import sys
from collections.abc import Callable, Sequence
from io import BytesIO
from typing import Any, Self
from weakref import WeakValueDictionary

from rollmill_envs.digest import digest
from rollmill_envs.errors import BadPicture, ImageError

MAX_BYTES = 20 << 20
MAX_PIXELS = 8000 * 8000
MEDIA_TYPES = {"png": "image/png", "jpeg": "image/jpeg", "gif": "image/gif", "webp": "image/webp"}
"""By a stored file's suffix. These are the formats that all three APIs take."""
NAME = rf"images/[0-9a-f]{{32}}\.(?:{'|'.join(MEDIA_TYPES)})"
"""A pattern for `Image.name`."""

_LONGEST_PATH = 500
_PIXELS_A_TOKEN = 750
_LEAST_TOKENS, _MOST_TOKENS = 300, 4800
"""Some models count a small picture as a whole tile, and large ones are scaled down."""

_known: WeakValueDictionary[str, "Image"] = WeakValueDictionary()


class Image:
    """A PNG, JPEG, GIF or WebP picture of at most 20 MiB and 64 million pixels. It is read at once, and never changed.

    Args:
        source: The file's bytes, or its path. A relative path starts in the folder of the file that calls this.

    Raises:
        ImageError: It cannot be read, is no such picture, or is too large.
    """

    __slots__ = ("__weakref__", "data", "height", "media_type", "name", "width")
    data: bytes
    media_type: str
    width: int
    height: int
    name: str
    """Its path in a run's directory, which holds a digest of `data`."""

    def __new__(cls, source: str | os.PathLike[str] | bytes | bytearray | memoryview) -> Self:
        if isinstance(source, bytes | bytearray | memoryview):
            return cls._of(bytes(source), "An image")
        if not isinstance(source, str | os.PathLike):
            raise ImageError(f"Image takes a path or a file's bytes, not a {type(source).__qualname__}.")
        folder = os.path.dirname(sys._getframe(1).f_globals.get("__file__") or "")
        path = os.path.join(folder, os.path.expanduser(source))
        try:
            return cls._of(_read(path), f"The image {path[:_LONGEST_PATH]}")
        except BadPicture as error:
            error.path = os.fspath(source)
            raise

    @classmethod
    def _of(cls, data: bytes, label: str) -> Self:
        if len(data) > MAX_BYTES:
            raise BadPicture(f"{label} is larger than the limit of {MAX_BYTES >> 20} MiB. Scale it down.")
        key = digest(data)
        if (image := _known.get(key)) is None:
            image = super().__new__(cls)
            suffix, image.width, image.height = _inspect(data, label)
            image.data, image.media_type, image.name = data, MEDIA_TYPES[suffix], f"images/{key}.{suffix}"
            image = _known.setdefault(key, image)
        return image  # type: ignore[return-value]

    @property
    def tokens(self) -> int:
        """A rough count of the tokens that a model takes it for."""
        return min(max(self.width * self.height // _PIXELS_A_TOKEN, _LEAST_TOKENS), _MOST_TOKENS)

    @property
    def label(self) -> str:
        """How text tells a model which image it means."""
        return f"image {self.name.removeprefix('images/')[:8]}"

    def __eq__(self, other: object) -> bool:
        return self.name == other.name if isinstance(other, Image) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"Image({self.name!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Image, (self.data,)

    def __deepcopy__(self, memo: object) -> Self:
        return self


Content = str | Image | Sequence[str | Image]
"""What a prompt or a tool's result may be."""


def shows_images(value: Any) -> bool:
    """Whether it is an image, or a list of images with any texts."""
    items = value if isinstance(value, list | tuple) else [value]
    return any(type(item) is Image for item in items) and all(isinstance(item, str | Image) for item in items)


def with_texts(content: Content, change: Callable[[str], str]) -> Content:
    if isinstance(content, str):
        return change(content)
    return content if isinstance(content, Image) else [change(one) if isinstance(one, str) else one for one in content]


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise BadPicture(f"The image {path[:_LONGEST_PATH]} cannot be read: {cause}.") from None


def _inspect(data: bytes, label: str) -> tuple[str, int, int]:
    """The format, width and height of a picture that is whole."""
    import PIL.Image

    too_many = BadPicture(f"{label} has more than the limit of {MAX_PIXELS:,} pixels. Scale it down.")
    try:
        with PIL.Image.open(BytesIO(data), formats=[suffix.upper() for suffix in MEDIA_TYPES]) as picture:
            width, height = picture.size
            if width * height > MAX_PIXELS:
                raise too_many
            if picture.format == "PNG":
                picture.verify()  # its checksums, at a small part of the cost of decoding
            else:
                picture.draft(None, (1, 1))
                picture.load()
            return str(picture.format).lower().replace("mpo", "jpeg"), width, height  # cameras write MPO
    except (ImageError, PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise too_many from None
    except PIL.UnidentifiedImageError:
        raise BadPicture(f"{label} is not a PNG, JPEG, GIF or WebP file.") from None
    except (OSError, SyntaxError, ValueError, IndexError, EOFError) as error:
        raise BadPicture(f"{label} is damaged: {error}.") from None
