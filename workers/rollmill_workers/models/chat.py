"""A conversation, kept as the bytes that will be sent."""

from array import array
from typing import TYPE_CHECKING, Protocol

from msgspec.structs import replace

from rollmill_envs.protocol import Message, Prompt
from rollmill_workers.models.turn import Caller, Turn, assistant_message

if TYPE_CHECKING:
    from rollmill_workers.models.apis.dialect import Dialect, Opening


class Chat:
    """Each message is encoded once, when it is added; the prompt's bytes are shared with other chats."""

    __slots__ = ("_dialect", "opening", "pieces", "size")

    def __init__(self, dialect: "Dialect", opening: "Opening") -> None:
        self._dialect = dialect
        self.opening = opening
        self.pieces: list[bytes] = []
        """One for each message, with the punctuation that joins it to what comes before."""
        self.size = len(opening.system) + len(opening.tools.encoded)
        """Bytes of prompt so far."""

    def add(self, message: Message) -> None:
        """Append a message in OpenAI chat form."""
        self._append(self._dialect.message(message, self, len(self.pieces)))

    def add_turn(self, turn: Turn) -> None:
        """Append a reply, with the calls that it has now."""
        if turn.written is not None:
            turn = replace(turn, text=turn.written)
        self._append(self._dialect.turn(turn, self, len(self.pieces)))

    def sampled(self, turn: Turn, ids: "array[int] | None") -> None:
        """In a feed: the ids of this chat's prompt and of `turn`, its reply, which the next prompt may extend."""

    def _append(self, piece: bytes) -> None:
        self.pieces.append(piece)
        self.size += len(piece)


class MessageChat(Chat):
    """For a model in this process, which needs messages and not the bytes of a request."""

    def __init__(self, prompt: Prompt) -> None:
        self.prompt = prompt
        self.system: list[Message] = (
            [{"role": "system", "content": "\n\n".join(prompt.system)}] if prompt.system else []
        )
        self.messages: list[Message] = []

    def add(self, message: Message) -> None:
        self.messages.append(message)

    def add_turn(self, turn: Turn) -> None:
        if turn.written is not None:
            turn = replace(turn, text=turn.written, reasoning=None)
        self.messages.append(assistant_message(turn))


class ChatModel(Protocol):
    """Whatever gives a role's replies: a model at an endpoint, a policy in this process, or a client of `serve`."""

    def chat(self, prompt: Prompt) -> Chat: ...

    async def reply(self, chat: Chat, caller: Caller) -> Turn: ...
