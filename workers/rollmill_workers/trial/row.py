"""A trial's row, derived from its record."""

import time
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec.structs import replace

from rollmill_envs.content import with_urls
from rollmill_envs.grade import Grade
from rollmill_envs.grading.verdict import as_metrics
from rollmill_workers.job import Cell
from rollmill_workers.models.turn import Turn
from rollmill_workers.models.wire.codec import encode
from rollmill_workers.policy.tokens import join_records
from rollmill_workers.rows import Row
from rollmill_workers.trial.anatomy import anatomy
from rollmill_workers.trial.episode import Episode
from rollmill_workers.trial.events import AGENT, JUDGE, NONE, USER, Action, End, ModelCall, pack, request_at
from rollmill_workers.trial.symptoms import (
    NO_TOOL_CALLED,
    REQUESTED_REASONING,
    TRUNCATED_PROMPT,
    asks_for_reasoning,
    why_no_tool,
)
from rollmill_workers.trial.transcript import Transcript


def attempt_columns(cell: Cell, episode: Episode, transcript: Transcript, started_at: float) -> dict[str, Any]:
    """What rows and error rows have in common."""
    lease, events = episode.lease, episode.record.events
    calls = [event for event in events if type(event) is ModelCall and event.turn]
    turns: dict[str, list[Turn]] = {AGENT: [], USER: [], JUDGE: []}
    for call in calls:
        assert call.turn
        turns[call.role.partition(".")[0]].append(call.turn)
    columns = lease.columns(cell) | _usage(turns[AGENT]) | {"started_at": started_at}
    if any(type(event) is ModelCall and not event.turn for event in events):
        columns["cost_usd"] = None  # an abandoned call may be billed, and reports no usage
    columns["model"] = next(
        (c.turn.model for c in reversed(calls) if c.role == AGENT and c.turn and c.turn.model), None
    )
    for role in episode.setup.samplers.keys() & {USER, JUDGE}:
        usage = _usage(turns[role])
        columns |= {f"{role}_{name}": usage[name] for name in ("input_tokens", "output_tokens", "cost_usd")}
    if USER in episode.setup.samplers:
        columns["user_turns"] = _json([c.turn.text for c in calls if c.role == USER and c.turn and not c.unusable])
    system = [{"role": "system", "content": text} for text in _system(episode, transcript)]
    for step in transcript.timeline:
        step.message += len(system)
    if made := episode.record.user_calls:
        places = (transcript.answers.get(call.message, len(transcript.messages)) + len(system) for call in made)
        columns["user_calls"] = _json([replace(call, message=at) for call, at in zip(made, places, strict=True)])
    messages = list(map(with_urls, transcript.messages)) if episode.setup.images_in_rows else transcript.messages
    return columns | {"messages": _json(system + messages)}


def scored_row(cell: Cell, episode: Episode, transcript: Transcript, grade: Grade, started_at: float) -> Row:
    events, end = episode.record.events, episode.end
    assert end
    calls = [event for event in events if type(event) is ModelCall]
    tools = [event for event in events if type(event) is Action and event.tool is not None]
    user_calls = episode.record.user_calls or ()
    failing: dict[str, None] = {}
    for action in tools:
        failing.pop(action.tool or "", None)
        if action.error:
            failing[action.tool or ""] = None
    task = episode.setup.suite.describe(episode.lease.task_id)
    failure, kinds, fields = anatomy(grade, end.stop_reason, transcript.last_words, list(failing))
    queued_s = episode.watch.held_s + sum(call.turn.queued_s for call in calls if call.turn)
    replayed_s = episode.replay.replayed_s if episode.replay else 0.0
    row = Row(
        **attempt_columns(cell, episode, transcript, started_at),
        domain=task.domain,
        group=task.group,
        metadata=task.metadata,
        user_instructions=task.user if USER in episode.setup.samplers else None,
        metrics=as_metrics(grade.metrics) or None if grade.metrics else None,
        reward=float(grade.reward),
        passed=bool(grade.passed),
        stop_reason=end.stop_reason,
        traceback=end.traceback,
        output=next(event.output for event in reversed(events) if type(event) is End),
        steps=sum(call.role == AGENT for call in calls),
        tool_calls=len(tools),
        tool_errors=sum(action.error for action in tools),
        tool_faults=sum(action.fault is not None for action in tools),
        tool_exceptions=[f"{action.tool}: {action.exception}" for action in tools if action.exception]
        + [f"{call.name}: {call.exception}" for call in user_calls if call.exception],
        dropped_defaults=sorted({f"{c.role}: {name}" for c in calls if c.turn for name in c.turn.dropped}) or None,
        duration_s=max(0.0, time.time() - started_at + replayed_s - queued_s),
        queued_s=queued_s,
        restarts=episode.record.restarts,
        failure=failure,
        difference_kinds=kinds,
        difference_fields=fields,
        error_tools=list(failing),
        grade=_json(grade),
        timeline=_json(transcript.timeline),
    )
    if any(turn.truncated for turn in (call.turn for call in calls) if turn):
        row.symptom = TRUNCATED_PROMPT
    elif not row.passed and asks_for_reasoning([*episode.system, *episode.opening], transcript.raw_reply):
        row.symptom = REQUESTED_REASONING
    elif not (tools or row.passed or end.traceback):
        row.symptom = why_no_tool([call.turn for call in calls if call.request and call.turn], episode.tools)
        if user_calls and row.symptom == NO_TOOL_CALLED:  # the job may be the user's alone
            row.symptom = None
    if episode.setup.keeps_tokens:
        versions = (call.turn.policy_version for call in calls if call.role == AGENT and call.turn)
        row.policy_version = min((version for version in versions if version is not None), default=None)
        row.tokens = join_records(call.tokens for call in calls if call.tokens)
        events = [replace(e, tokens=None) if type(e) is ModelCall else e for e in events]
    row.record = pack(events)
    return row


def _system(episode: Episode, transcript: Transcript) -> tuple[str, ...]:
    """Those under which the agent's first deed was written, which may be the agent's own."""
    own = None if transcript.first_reply == NONE else request_at(episode.record.events, transcript.first_reply)[0]
    return episode.system if own is None else own


def _usage(turns: list[Turn]) -> dict[str, Any]:
    # A rejected prompt used nothing.
    turns = [turn for turn in turns if turn.finish not in ("overflow", "refusal") or turn.usage.input is not None]
    cached = [turn.usage.cached for turn in turns]
    if None in cached and cached.count(None) < len(cached):  # some servers leave the count out when it is 0
        cached = [None if turn.usage.input is None else turn.usage.cached or 0 for turn in turns]
    return {
        "input_tokens": _total([turn.usage.input for turn in turns]),
        "cached_tokens": _total(cached),
        "output_tokens": _total([turn.usage.output for turn in turns]),
        "reasoning_tokens": _total([turn.usage.reasoning for turn in turns]),
        "cost_usd": _total([0.0, *(turn.cost_usd for turn in turns)]),
    }


def _total(parts: Iterable[Any]) -> Any:
    """None once any part is unknown."""
    return None if None in parts else sum(parts)


def _json(value: Any) -> bytes:
    try:
        return encode(value)
    except (TypeError, ValueError):  # a state or a check's detail holds an object that JSON has no form for
        return encode(msgspec.to_builtins(value, enc_hook=repr))
