"""A trial's token ids and logprobs, as the `tokens` column holds them: a MessagePack list of `TurnRecord`."""

import math
from array import array
from collections.abc import Iterable, Sequence

import msgspec

from rollmill_workers.models.turn import Tokens, Turn
from rollmill_workers.prefix import shared_length

NO_IDS = "the server gave no token ids"

_encode = msgspec.msgpack.Encoder().encode


class TurnVerdict(msgspec.Struct, array_like=True, gc=False):
    """The start of a record, which can be read without its ids."""

    problem: str | None
    """Why the turn cannot be trained on."""
    forks: bool
    """Its prompt does not begin with the previous prompt and output."""


class TurnRecord(TurnVerdict, array_like=True, gc=False):
    policy_version: int | None
    finish: str
    shared: int
    """How many ids the prompt has in common with the previous prompt and output."""
    new_ids: list[int]
    """The rest of the prompt."""
    output_ids: list[int]
    logprobs: list[float]
    """Empty when there is a problem."""
    spans: Sequence[tuple[int | None, int]] = ()
    """As in `Tokens`."""


read_verdicts = msgspec.msgpack.Decoder(list[TurnVerdict]).decode
_read_record = msgspec.msgpack.Decoder(TurnRecord).decode
read_records = msgspec.msgpack.Decoder(list[TurnRecord]).decode


class TokenLog:
    """Writes each turn as a change to the one before. Live trials are many, so ids are held packed."""

    __slots__ = ("_held", "latest")

    def __init__(self) -> None:
        self._held = array("I")
        self.latest: array[int] | None = None
        """The latest turn's prompt and output, if they are known."""

    def replay(self, encoded: bytes | None) -> None:
        """Take a turn that was recorded earlier."""
        self.latest = None
        if encoded and ((record := _read_record(encoded)).new_ids or record.output_ids or record.forks):
            self.latest = self._held = self._held[: record.shared] + array("I", record.new_ids + record.output_ids)

    def add(self, turn: Turn) -> bytes | None:
        """Return the turn's encoded record."""
        version, self.latest = turn.policy_version, None
        if turn.finish == "overflow":
            return None  # nothing was sampled
        held, tokens = self._held, turn.tokens
        whole = _packed(tokens.prompt_ids + tokens.output_ids) if tokens and tokens.prompt_ids else None
        if tokens is None or whole is None:
            record = TurnRecord(NO_IDS, False, version, turn.finish, len(held), [], [], [])
        else:
            prompt = whole[: len(tokens.prompt_ids)]
            shared = len(held) if prompt[: len(held)] == held else shared_length(held, prompt)
            problem = problem_with(tokens, turn.usage.output)
            logprobs = [] if problem else [logprob for logprob in tokens.logprobs if logprob is not None]
            new_ids, forks = tokens.prompt_ids[shared:], shared < len(held)
            record = TurnRecord(problem, forks, version, turn.finish, shared, new_ids, tokens.output_ids, logprobs)
            record.spans = tokens.spans
            self.latest = self._held = whole
        return _encode(record)


def note_versions(turn: Turn) -> None:
    """A turn comes with the version of its last request. It belongs to the oldest of all."""
    if (tokens := turn.tokens) and tokens.spans:
        tokens.spans = [(turn.policy_version if version is None else version, count) for version, count in tokens.spans]
        turn.policy_version = min((version for version, _ in tokens.spans if version is not None), default=None)


def join_records(records: Iterable[bytes]) -> bytes:
    return _encode(list(map(msgspec.Raw, records)))


def problem_with(tokens: Tokens | None, counted: int | None) -> str | None:
    """Why a turn's tokens cannot be trained on. `counted` is the server's own count of its output."""
    if not (tokens and tokens.prompt_ids and tokens.output_ids):
        return NO_IDS
    if counted is not None and counted != len(tokens.output_ids):
        return "the server counted more or fewer tokens than it gave ids for"
    if len(tokens.logprobs) != len(tokens.output_ids):
        return "the server did not give one logprob for each token"
    if not all(logprob is not None and math.isfinite(logprob) for logprob in tokens.logprobs):
        return "a logprob is not finite"
    return None


def _packed(ids: list[int]) -> "array[int] | None":
    try:
        return array("I", ids)
    except OverflowError:  # placeholders such as -1
        return None
