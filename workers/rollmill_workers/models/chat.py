"""A conversation, kept ready to be sent."""

from array import array
from functools import lru_cache
from typing import TYPE_CHECKING, ClassVar, Protocol

import orjson
from msgspec.structs import replace

from rollmill_envs.content import ImagePart, Parts, images_in, with_urls
from rollmill_envs.protocol import Message, Prompt
from rollmill_workers.models.apis.images import IMAGE_DATA, without_images
from rollmill_workers.models.turn import Caller, Turn, assistant_message
from rollmill_workers.models.wire.codec import Pieces, encode

if TYPE_CHECKING:
    from rollmill_workers.models.apis.dialect import Dialect, Opening


_BYTES_A_TOKEN = 4
_LONG_TEXT = 256
_COPIED_BYTES = 32 << 20
"""A worker's chats may keep so much as plain bytes, which are quicker to send."""


class _AfterImages(bytes):
    """The last piece of a message that holds images."""

    images: list[ImagePart]
    """It keeps them in memory."""
    start: int
    """The message's first piece."""
    of_results: Parts
    """The message's content, if it only carries the images of the tool results before it."""


class Chat:
    """Each message is encoded when it is added; the prompt's bytes are shared with other chats.

    The agent and the record already hold a message's text. So once chats have copied `_COPIED_BYTES`, they keep a long
    text itself, which is encoded for each request.
    """

    __slots__ = ("_copied", "_dialect", "latest", "opening", "pieces", "size")
    _copied_by_all: ClassVar = [0]
    """In a list, since setting a class's attribute slows every use of the class."""

    def __init__(self, dialect: "Dialect", opening: "Opening") -> None:
        self._dialect = dialect
        self.opening = opening
        self.pieces: Pieces = []
        """The messages, each with the punctuation that joins it to what comes before. A long text may be a piece of
        its own. So is an image's base64, which all chats share."""
        self.latest = b""
        """The first piece of the latest message."""
        self._copied = 0
        self.size = len(opening.system) + len(opening.tools.encoded)
        """Bytes of prompt so far. An image counts as text of as many tokens."""

    def __del__(self) -> None:
        self._copied_by_all[0] -= self._copied

    def add(self, message: Message) -> None:
        """Append a message in OpenAI chat form, whose images are named."""
        pieces, images = self.pieces, type(content := message.get("content")) is list and images_in(content)
        if (images or (pieces and type(pieces[-1]) is _AfterImages)) and message["role"] == "tool":
            self._add_result(message)
        elif images:
            self._append_with_images(self._dialect.message(message, self, len(pieces)), images)
        else:
            self._append(self._dialect.message(message, self, len(pieces)), content)

    @property
    def has_images(self) -> bool:
        return any(type(piece) is _AfterImages for piece in self.pieces)

    def _add_result(self, message: Message) -> None:
        """Where a result must be text, its images follow the reply's last result, in a user message."""
        dialect, pieces, carried = self._dialect, self.pieces, []
        if pieces and type(last := pieces[-1]) is _AfterImages and last.of_results:
            carried = last.of_results
            self.size -= sum(map(len, pieces[last.start :: 2])) + self._weight(last.images)
            del pieces[last.start :]
        if dialect.profile.text_results and images_in(message["content"]):
            message, moved = without_images(message)
            carried = carried + moved
        self._append_with_images(dialect.message(message, self, len(pieces)), images_in(message["content"]))
        if carried:
            piece = dialect.before_result_images + dialect.message(
                {"role": "user", "content": carried}, self, len(pieces)
            )
            self._append_with_images(piece, images_in(carried), carried)

    def _append_with_images(self, piece: bytes, images: list[ImagePart], of_results: Parts | None = None) -> None:
        if not images:
            self._append(piece)
            return
        *texts, end = piece.split(IMAGE_DATA)
        last = _AfterImages(end)
        last.images, last.start, last.of_results = images, len(self.pieces), of_results or []
        for text, part in zip(texts, images, strict=True):
            self.pieces += [text, part.shown.base64]
        self.pieces.append(last)
        self.latest = texts[0]
        self.size += len(piece) - len(images) + self._weight(images)

    def _weight(self, images: list[ImagePart]) -> int:
        return sum(part.image.tokens for part in images) * _BYTES_A_TOKEN * self._dialect.profile.image_cost

    def add_turn(self, turn: Turn) -> None:
        """Append a reply, with the calls that it has now."""
        if turn.written is not None:
            turn = replace(turn, text=turn.written)
        self._append(self._dialect.turn(turn, self, len(self.pieces)), turn.text)

    def let_go_of(self, text: object) -> bytes | None:
        """If the latest message's text is a piece of its own, put its encoding in its place, and return that."""
        if len(self.pieces) < 2 or self.pieces[-2] is not text:
            return None
        self.pieces[-2] = encoded = encode(text)
        return encoded

    def sampled(self, turn: Turn, ids: "array[int] | None") -> None:
        """In a feed: the ids of this chat's prompt and of `turn`, its reply, which the next prompt may extend."""

    def _append(self, piece: bytes, text: object = None) -> None:
        self.size += len(piece)
        if type(text) is str and len(text) >= _LONG_TEXT:
            if self._copied_by_all[0] < _COPIED_BYTES:
                self._copied += len(piece)
                self._copied_by_all[0] += len(piece)
            elif around := _around(text, piece):
                self.latest = around[0]
                self.pieces += around[0], text, around[1]
                return
        self.latest = piece
        self.pieces.append(piece)


@lru_cache(maxsize=64)
def _shared(piece: bytes) -> bytes:
    """Most replies begin alike."""
    return piece


def _around(text: str, piece: bytes) -> tuple[bytes, bytes] | None:
    """What stands before and after a text in its encoded message, if the dialect wrote it as it is."""
    try:
        encoded = orjson.dumps(text)
    except orjson.JSONEncodeError:  # half a surrogate pair
        return None
    at = piece.find(encoded[:64])
    return (_shared(piece[:at]), piece[at + len(encoded) :]) if at >= 0 and piece.startswith(encoded, at) else None


class MessageChat(Chat):
    """For a model in this process, which needs messages and not the bytes of a request."""

    def __init__(self, prompt: Prompt) -> None:
        self.prompt, self.pieces, self._copied = prompt, [], 0
        self.system: list[Message] = (
            [{"role": "system", "content": "\n\n".join(prompt.system)}] if prompt.system else []
        )
        self.messages: list[Message] = []

    def add(self, message: Message) -> None:
        self.messages.append(with_urls(message))

    def add_turn(self, turn: Turn) -> None:
        if turn.written is not None:
            turn = replace(turn, text=turn.written, reasoning=None)
        self.messages.append(assistant_message(turn))


class ChatModel(Protocol):
    """Whatever gives a role's replies: a model at an endpoint, a policy in this process, or a client of `serve`."""

    def chat(self, prompt: Prompt) -> Chat: ...

    async def reply(self, chat: Chat, caller: Caller) -> Turn: ...
