"""The records that a worker hands in. Their fields are the columns of `trials/` and `errors/`."""

from typing import Annotated

from msgspec import Meta, Struct, json

Json = Annotated[bytes, Meta(title="json")]
"""UTF-8 JSON, stored as text."""

Instant = Annotated[float, Meta(title="instant")]
"""Seconds since the epoch, stored as a UTC timestamp."""


UNCHANGED = "unchanged"
"""The kind of error row, never stored, by which a check says that a trial replayed as it was."""


class Attempt(Struct, kw_only=True, gc=False):
    """What every try at a trial records, however it ends."""

    trial_id: str
    suite: str
    task_id: str
    arm: str
    factors: dict[str, str]
    repeat: int
    simulated: bool = False
    task_hash: str | None = None
    """A digest of the task's content, its suite's included."""
    domain: str | None = None
    group: str | None = None
    metadata: dict[str, str] | None = None
    """The short values of the task's."""
    started_at: Instant | None = None
    model: str | None = None
    """The name that the agent's server reported."""
    input_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    reasoning_tokens: int | None = None
    cost_usd: float | None = None
    user_input_tokens: int | None = None
    user_output_tokens: int | None = None
    user_cost_usd: float | None = None
    judge_input_tokens: int | None = None
    judge_output_tokens: int | None = None
    judge_cost_usd: float | None = None
    messages: Json = b"[]"
    user_turns: Json | None = None
    """Every reply of the simulated user's model, in order."""
    user_calls: Json | None = None
    """A list of `UserCall`, where the simulated user has made any."""
    record: bytes | None = None
    """The trial's events, from which it replays: a MessagePack list. Null in rows of format 1 and in imports."""
    traceback: str | None = None

    @property
    def total_cost_usd(self) -> float | None:
        return None if self.cost_usd is None else self.cost_usd + (self.user_cost_usd or 0) + (self.judge_cost_usd or 0)


class Row(Attempt, kw_only=True, gc=False):
    """One scored trial."""

    reward: float
    passed: bool
    stop_reason: str | None
    """Null only in an import whose file does not say."""
    steps: int | None = None
    tool_calls: int | None = None
    tool_errors: int | None = None
    tool_faults: int = 0
    """Injected faults."""
    duration_s: float | None = None
    """Without `queued_s`."""
    queued_s: float | None = None
    restarts: int = 0
    """Times that an interrupted trial could not be replayed and began again."""
    symptom: str | None = None
    """A sign that the server is set up wrongly."""
    failure: str | None = None
    """A failed trial's one signature."""
    difference_kinds: list[str] = []
    difference_fields: list[str] = []
    """Each `table.field` in which the state is wrong."""
    error_tools: list[str] = []
    """Tools whose last call gave an error."""
    grade: Json = b"{}"
    timeline: Json | None = None
    """A list of `Step`."""
    policy_version: int | None = None
    """Feeds only: the oldest policy that took a turn."""
    group_id: int | None = None
    """Feeds only: the trials of one visit to a task share it."""
    dropped: str | None = None
    """Feeds only: why the trial's group was not delivered."""
    training_reward: float | None = None
    """Feeds only: what `score` made of the trial."""
    tokens: bytes | None = None
    """Feeds only: token ids and logprobs."""
    tool_exceptions: list[str] | None = None
    """`tool: Type` for each call that raised an unexpected exception."""
    output: str | None = None
    """What the agent's program printed."""
    dropped_defaults: list[str] | None = None
    """`role: setting` for each default that a model does not accept."""
    metrics: dict[str, float] | None = None
    user_instructions: str | None = None
    """What the task told the simulated user."""


class ErrorRow(Attempt, kw_only=True, gc=False):
    """One attempt that ended without a score. A retry replays its replies, and counts their usage again."""

    kind: str
    """A role's `ROLE_endpoint`, agent, parse, environment, grader, crash, cancelled or diverged."""
    error: str
    stop_reason: str | None = None
    """Set when the conversation had ended and only grading was left."""
    outage: bool | None = None
    """For an endpoint's error: it was down, busy or out of reach, as opposed to rejecting this request."""


class Step(Struct, omit_defaults=True, gc=False):
    """What the transcript does not say about one of its messages."""

    message: int
    """Its position in `messages`."""
    seconds: float | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    error: bool = False
    fault: str | None = None


class UserCall(Struct, gc=False, omit_defaults=True):
    """A call that the simulated user made to a tool of its own."""

    message: int
    """The position in `messages` of the user's words that followed it."""
    name: str
    arguments: str
    result: str
    error: bool
    exception: str | None = None
    """The type of what the tool raised unexpectedly."""


def user_calls_by_message(column: str | None) -> dict[int, list[UserCall]]:
    found: dict[int, list[UserCall]] = {}
    for call in json.decode(column or "[]", type=list[UserCall]):
        found.setdefault(call.message, []).append(call)
    return found
