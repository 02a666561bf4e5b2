"""What the token-in clients share: a chat that remembers its ids, and a server's routes beside its chat route."""

from array import array
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from rollmill_envs.protocol import Message
from rollmill_workers.models.apis.dialect import Dialect, Opening
from rollmill_workers.models.apis.reply import malformed, parse_object
from rollmill_workers.models.chat import Chat
from rollmill_workers.models.tokens.history import History
from rollmill_workers.models.turn import CallError, Turn, assistant_message
from rollmill_workers.models.wire.codec import encode, mend
from rollmill_workers.models.wire.http import Document, Http
from rollmill_workers.models.wire.route import Route

T = TypeVar("T")


class Ids(msgspec.Struct):
    """What `/tokenize` gives."""

    tokens: list[int]


class TokenChat(Chat):
    __slots__ = ("history",)

    def __init__(self, dialect: Dialect, opening: Opening) -> None:
        super().__init__(dialect, opening)
        self.history = History()

    def add(self, message: Message) -> None:
        self.history.add(len(self.pieces), message)
        super().add(message)

    def add_turn(self, turn: Turn) -> None:
        self.history.add(len(self.pieces), assistant_message(turn), turn)
        if turn.calls:  # A template writes its own line break before a call.
            turn = replace(turn, text=turn.text.rstrip(), written=turn.written and turn.written.rstrip())
        super().add_turn(turn)

    def sampled(self, turn: Turn, ids: "array[int] | None") -> None:
        self.history.sampled(len(self.pieces), turn, ids)

    async def extended(self, render: Callable[..., Awaitable[list[int]]]) -> list[int] | None:
        """The last prompt and sample, and what was said since. After a stop string there is no end token to go by."""
        if "stop" in self._dialect.spec.sampling.extra_body:
            return None
        return await self.history.extended(render)

    def rewritten(self, request: list[bytes], turn: Turn, messages: Sequence[Message]) -> dict[str, Any]:
        """This chat's request, with these in place of the last sample and what follows it."""
        dialect, at = self._dialect, self.history.position
        pieces = [dialect.turn(turn, self, at), *(dialect.message(message, self, at + 1) for message in messages)]
        body: dict[str, Any] = msgspec.json.decode(b"".join([*request[: at - len(self.pieces) - 1], *pieces, b"]}"]))
        return body


class UnsupportedError(Exception):
    """The server will not answer this, however often it is asked."""

    def __init__(self, error: CallError) -> None:
        super().__init__(str(error))
        self.lasting = error.status in (403, 404, 405, 501)
        """It lacks the route."""


class Server:
    """One replica."""

    def __init__(self, dialect: Dialect, http: Http, chat_route: Route) -> None:
        self.dialect, self._http, self._chat_route = dialect, http, chat_route

    async def ask(self, path: str | None, body: list[bytes] | dict[str, Any], shape: type[T]) -> T:
        """No path is the chat route."""
        route = self._chat_route
        if path is not None:
            root = route.url.path.removesuffix(self.dialect.path).removesuffix("/v1")
            route = self._http.route(route.url.with_path(root + path, keep_query=True))
        pieces = body if isinstance(body, list) else [encode({"model": self.dialect.spec.name, **body})]
        document, _ = await self._http.post(route, pieces, Document, streamed=False)
        try:
            return msgspec.convert(mend(parse_object(document.body)), shape)
        except msgspec.ValidationError as error:
            raise malformed(str(error)) from None

    async def ask_if_able(self, path: str, body: dict[str, Any], shape: type[T]) -> T:
        """For a route that a gateway may hide. Raises UnsupportedError, or CallError for what a retry may mend."""
        try:
            return await self.ask(path, body, shape)
        except CallError as error:
            if error.status in (400, 403, 404, 405, 422, 501):
                raise UnsupportedError(error) from None
            raise
