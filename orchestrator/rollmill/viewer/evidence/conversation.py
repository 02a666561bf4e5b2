"""A stored trial as turns: its `messages`, and what its record adds to them."""

import json
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from rollmill.query.images import reference_in
from rollmill.viewer.evidence.requests import Requests
from rollmill.viewer.evidence.turns import SIDE_CALL, Call, Turn, readable
from rollmill_envs.protocol import Message
from rollmill_workers.agents.text_actions import RESPOND, parse_action
from rollmill_workers.rows import Step, UserCall, user_calls_by_message
from rollmill_workers.trial.events import AGENT, NONE, Action, End, Event, ModelCall, Opening, split_record, unpack
from rollmill_workers.trial.fork_replay import replies_in
from rollmill_workers.trial.transcript import RESULT_PREFIX

_THOUGHTS = ("thinking", "redacted_thinking", "reasoning")
_ENDINGS = {
    "length": "The reply was cut off.",
    "refusal": "The model refused.",
    "overflow": "The request did not fit the context window.",
}
_steps = msgspec.json.Decoder(list[Step]).decode


def turns_of(row: Mapping[str, Any]) -> list[Turn]:
    steps = {step.message: step for step in _steps(row.get("timeline") or "[]")}
    user_calls = user_calls_by_message(row.get("user_calls"))
    turns = _read(json.loads(row["messages"] or "[]"), steps, user_calls)
    record = row.get("record")
    turns = _with_record(turns, unpack(split_record(record))) if record else _without_record(turns)
    made = (call for turn in turns if turn.role == "assistant" for call in turn.calls)
    for number, call in enumerate(made, 1):
        call.number = number
    # The episode ended before the user spoke.
    return turns + [Turn("user", "", user_calls=list(map(_user_call, last))) for last in user_calls.values()]


def _read(messages: Iterable[Message], steps: Mapping[int, Step], user_calls: dict[int, list[UserCall]]) -> list[Turn]:
    """Messages in OpenAI's form or with Anthropic's content blocks. Those `user_calls` that it places are removed."""
    turns: list[Turn] = []
    unanswered: list[tuple[str | None, Call]] = []
    for position, message in enumerate(messages):
        role, content, step = str(message.get("role")), message.get("content"), steps.get(position)
        if role == "tool" and unanswered:
            _answer(unanswered, message.get("tool_call_id"), content, step)
            continue
        said, thoughts = [], [message.get("reasoning_content") or message.get("reasoning")]
        calls = list(map(_listed_call, _as_list(message.get("tool_calls") or [])))
        blocks = _as_list(content)
        for block in blocks:
            kind = block.get("type") if isinstance(block, dict) else None
            if kind == "tool_result" and unanswered:
                failed = Step(position, error=True) if block.get("is_error") else step
                _answer(unanswered, block.get("tool_use_id"), block.get("content"), failed)
            elif kind == "tool_use":
                calls.append((block.get("id"), _call(block, "input")))
            elif kind in _THOUGHTS:
                thoughts.append(block.get("thinking") or block.get("text") or block.get("summary") or "(withheld)")
            else:
                said.append(block)
        if said or calls or any(thoughts) or not blocks:
            unanswered = calls or unanswered * (role != "assistant")
            turns.append(
                Turn(role, _text(said), _text(thoughts), [call for _, call in calls], step, images=_images(said))
            )
            turns[-1].user_calls = list(map(_user_call, user_calls.pop(position, ())))
    return turns


def _answer(unanswered: list[tuple[str | None, Call]], call_id: Any, content: Any, step: Step | None) -> None:
    ids = [known for known, _ in unanswered]
    _, call = unanswered.pop(ids.index(call_id) if call_id in ids else 0)
    call.result, call.step, call.images = readable(_text(content)), step, _images(content)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _listed_call(made: Any) -> tuple[str | None, Call]:
    """An imported transcript may hold anything here. What is not in OpenAI's form is shown whole."""
    match made:
        case {"function": dict(function)}:
            return made.get("id"), _call(function, "arguments")
    return None, Call("unknown tool", _text(made))


def _call(made: Mapping[str, Any], arguments: str) -> Call:
    given = made.get(arguments)
    return Call(str(made.get("name")), given if isinstance(given, str) else json.dumps(given, ensure_ascii=False))


def _user_call(made: UserCall) -> Call:
    return Call(made.name, made.arguments, readable(made.result), Step(0, error=made.error))


def _text(content: Any) -> str:
    if isinstance(content, list):
        parts = (
            part.get("text", part) if isinstance(part, dict) else part for part in content if not reference_in(part)
        )
        return "\n".join(filter(None, map(_text, parts)))
    return "" if content is None else content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)


def _images(content: Any) -> list[str]:
    """Only those that the run holds. Any other stays text, so nothing is fetched."""
    return list(filter(None, map(reference_in, content))) if isinstance(content, list) else []


def _is_text_result(turns: Sequence[Turn], at: int) -> bool:
    return at < len(turns) and turns[at].role == "user" and turns[at].text.startswith(RESULT_PREFIX)


def _join_result(turns: list[Turn], at: int, name: str, arguments: str) -> None:
    """The reply at `at` wrote a call as text, so the user message after it is a tool's result."""
    result = turns.pop(at + 1)
    text = result.text.removeprefix(RESULT_PREFIX).removeprefix("\n" * bool(result.images))
    turns[at].calls.append(Call(name, arguments, readable(text), result.step, images=result.images))


def _without_record(turns: list[Turn]) -> list[Turn]:
    """Imports and rows of format 1. Their calls that were written as text can only be parsed again."""
    for at in reversed(range(len(turns))):
        written = turns[at].role == "assistant" and not turns[at].calls and _is_text_result(turns, at + 1)
        if written and (action := parse_action(turns[at].text)) and action[0] != RESPOND:
            _join_result(turns, at, action[0], json.dumps(action[1], ensure_ascii=False))
    for number, turn in enumerate((turn for turn in turns if turn.role == "assistant"), 1):
        turn.number = number
    return turns


def _with_record(turns: list[Turn], events: Sequence[Event]) -> list[Turn]:
    numbers = {position: number for number, position in enumerate(replies_in(events), 1)}
    calls = {at: event for at, event in enumerate(events) if type(event) is ModelCall and event.request}
    requests = Requests(events, calls)
    shown = {part for turn in turns for part in _parts(turn)} if requests.has_own else set()
    replies, actions = _replies(turns, events, calls)
    aside = sorted(calls.keys() - set(replies.values()), reverse=True)

    def side_calls_before(limit: int) -> Iterator[Turn]:
        while aside and aside[-1] < limit:
            position = aside.pop()
            yield _side_call(calls[position], numbers.get(position), *requests.of_side_call(position))

    found: list[Turn] = []
    for at, turn in enumerate(turns):
        acted = actions.get((at, 0), NONE)
        if (position := replies.get(at, NONE)) != NONE:
            turn.number, turn.model = numbers.get(position), _other_model(calls[position])
            sent = (one for message in requests.of_reply(position) for one in _read([message], {}, {}))
            # A program's own work is in the conversation already, and it may send that in another form.
            turn.request = [one for one in sent if not shown.issuperset(_parts(one))]
        found += [*side_calls_before(acted if position == NONE else position), turn]
        for number, call in enumerate(turn.calls):
            call.side_calls = list(side_calls_before(actions.get((at, number), NONE)))
        found += side_calls_before(acted)  # before the user answers
    return [*found, *side_calls_before(len(events))]


def _parts(turn: Turn) -> Iterator[Hashable]:
    yield from filter(None, [readable(turn.text).strip(), *turn.images])
    for call in turn.calls:
        yield from filter(None, [call.action, call.result and call.result.strip(), *call.images])


def _replies(
    turns: list[Turn], events: Sequence[Event], calls: Mapping[int, ModelCall]
) -> tuple[dict[int, int], dict[tuple[int, int], int]]:
    """The position in the record of each turn that a model wrote, and of each action by its turn and its place there.

    Results of calls written as text join their turns.
    """
    opening = next((len(event.messages) for event in events if type(event) is Opening), 0)
    start = next((at for at, turn in enumerate(turns) if turn.role != "system"), 0)
    # The opening's own tool messages are part of its turns, and no reply has been timed yet.
    at = next((n for n in range(start, min(start + opening, len(turns))) if turns[n].step), start + opening)
    replies, actions, taken = {}, {}, 0
    for position, action in enumerate(events):
        if type(action) is Action and (found := next(_places(turns, at, taken, action), None)):
            at, taken = found
            replies[at], actions[found] = action.reply, position
            if action.call_id is not None:
                taken += 1
                continue
            if action.tool is not None:
                _join_result(turns, at, action.tool, action.text)
            at, taken = at + 1, 0
    # What is left never acted: the reply in which the episode ended, and a program's work with its own tools.
    last = [event.reply for event in events if type(event) is End and event.reply != NONE]
    placed = set(replies.values())
    idle = [position for position in dict.fromkeys([*last, *calls]) if position not in placed]
    for at, turn in enumerate(turns):
        if turn.role == "assistant" and turn.step and at not in replies:
            replies[at] = next((position for position in idle if _is_reply(turn, calls[position])), NONE)
            idle = [position for position in idle if position != replies[at]]
    return replies, actions


def _places(turns: Sequence[Turn], start: int, taken: int, action: Action) -> Iterator[tuple[int, int]]:
    """The turns from `start` on, and the calls in them, that may be this action. `taken` calls of the first are not."""
    for at in range(start, len(turns)):
        turn = turns[at]
        if turn.role != "assistant":
            continue
        if action.call_id is not None:
            made = list(enumerate(turn.calls))[taken if at == start else 0 :]
            yield from ((at, n) for n, call in made if (call.name, call.arguments) == (action.tool, action.text))
        elif not turn.calls and (action.tool is None or _is_text_result(turns, at + 1)):
            yield at, 0


def _is_reply(turn: Turn, call: ModelCall) -> bool:
    made = [(one.name, one.arguments) for one in call.turn.calls] if call.turn else None
    return bool(call.turn and call.turn.text == turn.text) and made == [(one.name, one.arguments) for one in turn.calls]


def _other_model(call: ModelCall) -> str | None:
    return call.role.removeprefix(f"{AGENT}.") if call.role != AGENT else None


def _side_call(call: ModelCall, number: int | None, sent: list[Message], earlier: int) -> Turn:
    turn = Turn(SIDE_CALL, "", number=number, model=_other_model(call), request=_read(sent, {}, {}), earlier=earlier)
    if not (reply := call.turn):
        turn.note = "No reply came before the agent or the episode moved on."
        return turn
    turn.text, turn.reasoning, turn.note = reply.text, reply.reasoning or "", _ENDINGS.get(reply.finish, "")
    turn.calls = [Call(made.name, made.arguments) for made in reply.calls]
    turn.step = Step(0, round(reply.latency_s, 3), reply.usage.input, reply.usage.output)
    return turn
