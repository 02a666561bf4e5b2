"""One model reply, whichever API it came from, and the ways in which a call can fail."""

from collections.abc import Sequence
from enum import Enum
from typing import Any, Literal

from msgspec import Struct

from rollmill_envs.errors import InfrastructureError
from rollmill_envs.protocol import Message

Finish = Literal["stop", "length", "refusal", "overflow"]
TRIAL_HEADER, TURN_HEADER = "X-Rollmill-Trial", "X-Rollmill-Turn"
"""They tell the simulated model who is calling."""
ON_THE_WIRE = "the {}'s model"
"""What a caller waits for while nothing on our side holds its call up."""


class ToolCall(Struct, array_like=True, gc=False):
    id: str
    name: str
    arguments: str
    """As the model wrote them, valid or not."""


class Usage(Struct, array_like=True, gc=False):
    """Token counts; None where the server gave none."""

    input: int | None = None
    """Cached and cache-written tokens included."""
    output: int | None = None
    """Reasoning included."""
    cached: int | None = None
    cache_write: int | None = None
    reasoning: int | None = None
    cache_write_1h: int | None = None
    """The part of `cache_write` that is kept for an hour."""


class Tokens(Struct, array_like=True):
    """The server's own ids for one request, as it gave them."""

    prompt_ids: list[int]
    output_ids: list[int]
    logprobs: list[float | None]
    spans: Sequence[tuple[int | None, int]] = ()
    """Of a turn that went on after an abort: for each request, its policy version and how many ids it sampled."""


class Turn(Struct, array_like=True, gc=False):
    """A complete reply. It is journaled as MessagePack, so all of it is plain data."""

    text: str
    """Speech alone."""
    calls: list[ToolCall]
    finish: Finish
    """`length` drops any call that was cut off. `overflow` and a filtered prompt come as a turn with no content."""
    usage: Usage
    model: str | None = None
    """The name that the server reported."""
    reasoning: str | None = None
    """Readable reasoning, for the transcript."""
    native: Any = None
    """What must go back to the provider as it came, beyond text and calls: reasoning items, signatures."""
    tokens: Tokens | None = None
    cost_usd: float | None = None
    latency_s: float = 0.0
    queued_s: float = 0.0
    """Time spent waiting for quota and between retries."""
    policy_version: int | None = None
    """Feeds only: the policy under which the request was sent."""
    truncated: bool = False
    """The server counted too few tokens for the prompt."""
    written: str | None = None
    """The text as it came, if it held reasoning. This is what goes back to the model."""
    dropped: tuple[str, ...] = ()
    """The defaults that the request went without, since the model does not accept them."""


def call_as_dict(call_id: str, name: str, arguments: str) -> Message:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def assistant_message(turn: Turn) -> Message:
    message: Message = {"role": "assistant", "content": turn.text}
    if turn.calls:
        message["content"] = turn.text or None
        message["tool_calls"] = [call_as_dict(call.id, call.name, call.arguments) for call in turn.calls]
    if turn.reasoning:
        message["reasoning"] = turn.reasoning
    return message


class Remedy(Enum):
    """What to do about a failed call. The fifth outcome, ending the trial, is a `Turn`."""

    RETRY = "retry"
    SLOW_DOWN = "slow_down"
    FAIL_ATTEMPT = "fail_attempt"
    STOP_RUN = "stop_run"


class CallError(InfrastructureError):
    """A failed call. The message never holds a key."""

    status: int | None = None
    """Of the HTTP response, if that is what failed it."""

    def __init__(
        self,
        message: str,
        remedy: Remedy,
        *,
        retry_after: float | None = None,
        unreachable: bool = False,
        billable: bool = False,
    ) -> None:
        super().__init__(message)
        self.remedy = remedy
        self.retry_after = retry_after
        """The wait that the server asked for, in seconds, already checked to be sane."""
        self.unreachable = unreachable
        """No connection could be made."""
        self.billable = billable
        """The server may have generated, and charged for, a reply."""


class Caller(Struct, gc=False):
    """Who is making a call, and what it is waiting for."""

    suite: str
    task_id: str
    arm: str
    repeat: int
    role: str
    seed: int
    """The trial's seed; each request's own derives from it and `calls`."""
    calls: int = 0
    """The call's number among its role's in the trial."""
    under_way: bool = False
    """The trial has had a reply, so it goes before new trials."""
    replica: int = -1
    """The replica that this trial stays on; -1 before its first call."""
    turns: int = 0
    """Assistant messages in the trial's main conversation so far."""
    first_prompt: int = 0
    """For a policy in this process: the tokens in the trial's first prompt."""
    waiting: str = ON_THE_WIRE
    """With a place for the role."""
    delayed_s: float = 0.0
    """How long this call has waited for quota, budget or memory. Infinite once an attempt has come to nothing."""
