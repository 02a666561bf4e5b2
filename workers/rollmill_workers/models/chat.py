"""A conversation, kept as the bytes that will be sent."""

from typing import TYPE_CHECKING

from rollmill_envs.protocol import Message
from rollmill_workers.models.turn import Turn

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
        self._append(self._dialect.turn(turn, self, len(self.pieces)))

    def replace(self, index: int, message: Message) -> None:
        """Rewrite a message that is not the assistant's, keeping its role. `index` counts messages as added."""
        piece = self._dialect.message(message, self, index)
        self.size += len(piece) - len(self.pieces[index])
        self.pieces[index] = piece

    def _append(self, piece: bytes) -> None:
        self.pieces.append(piece)
        self.size += len(piece)
