"""The main conversation, derived from a record: what reached the environment, and what came back.

Side calls, drafts and calls that the agent chose not to make are not in it, so no grader takes them for deeds.
"""

from collections.abc import Sequence

from rollmill_envs.content import Parts, text_part
from rollmill_envs.protocol import Message
from rollmill_workers.models.turn import assistant_message, call_as_dict
from rollmill_workers.rows import Step
from rollmill_workers.trial.events import NONE, Action, End, Event, ModelCall
from rollmill_workers.trial.own_work import OwnWork

RESULT_PREFIX = "API output: "


def result_message(action: Action, text: str | Parts | None, named: bool) -> Message | None:
    if action.tool is None:
        return None if text is None else {"role": "user", "content": text}
    if action.call_id is None:
        if isinstance(text, list):
            return {"role": "user", "content": [text_part(RESULT_PREFIX), *text]}
        return {"role": "user", "content": f"{RESULT_PREFIX}{text or ''}"}
    message = {"role": "tool", "tool_call_id": action.call_id, "content": text or ""}
    if named:
        message["name"] = action.tool
    return message


class Transcript:
    def __init__(self, opening: Sequence[Message], named: bool) -> None:
        self.messages = list(opening)
        self.timeline: list[Step] = []
        self.answers = {NONE: max(len(opening) - 1, 0)}
        """Where the user's words stand: those that opened, and those that answered each action by its number."""
        self.first_reply = NONE
        self.last_words = self.raw_reply = ""
        self._named = named
        self._read = self._actions = 0
        self._reply = NONE
        self._calls: list[Message] = []
        """Of the latest assistant message, which came from `_reply`."""
        self._as_meant: dict[int, Message | None] = {}
        """By position, what stands for a message that holds an action as text, or its result. None hides it."""
        self._own_work: OwnWork | None = None
        self._shown = NONE
        """The latest of the model's replies in `messages`."""

    def for_graders(self) -> list[Message]:
        """With each action that was written as text in its ordinary form, so that only the words said are speech."""
        meant = (self._as_meant.get(position, message) for position, message in enumerate(self.messages))
        return list(filter(None, meant))

    def update(self, events: Sequence[Event], results: Sequence[str | Parts | None]) -> list[Message]:
        """Take in the events that are new since the last update."""
        for position, event in enumerate(events[self._read :], self._read):
            if type(event) is Action:
                self._add_action(events, event, results[self._actions])
                self._actions += 1
            elif type(event) is End and event.reply != NONE:
                self._add_unfinished(events, event.reply, event.words)
            elif type(event) is End:
                self._add_own_work(events, NONE)
            elif type(event) is ModelCall and event.request and event.request.models_s is not None:
                self._own_work = self._own_work or OwnWork()
                self._own_work.note(position, event)
        self._read = len(events)
        return self.messages

    def _add_action(self, events: Sequence[Event], action: Action, text: str | Parts | None) -> None:
        if action.tool is None or action.call_id is None:
            opened = self._open(events, action.reply, action.text)
            if opened.pop("tool_calls", None) and self._own_work:  # a program speaks through a tool
                opened["content"] = action.text
            self._calls = []
            if action.tool is None:
                self._said(action.text)
                self.answers[self._actions] = len(self.messages)
            else:
                self._called(action.tool, action, text)
            self.last_words = action.text if action.tool is None else self.last_words
        else:
            same_reply = action.reply == self._reply != NONE and self._calls
            if not same_reply or any(call["id"] == action.call_id for call in self._calls):
                self._open(events, action.reply, None)["tool_calls"] = self._calls = []
            self._calls.append(call_as_dict(action.call_id, action.tool, action.text))
        if action.tool is not None and (action.error or action.seconds):
            self.timeline.append(Step(len(self.messages), action.seconds, error=action.error, fault=action.fault))
        if message := result_message(action, text, self._named):
            self.messages.append(message)

    def _said(self, words: str) -> None:
        if words != self.messages[-1]["content"]:
            self._as_meant[len(self.messages) - 1] = self.messages[-1] | {"content": words}

    def _called(self, tool: str, action: Action, text: str | Parts | None) -> None:
        position, call_id = len(self.messages) - 1, f"t{self._actions:08}"
        calls = [call_as_dict(call_id, tool, action.text)]
        self._as_meant[position] = {"role": "assistant", "content": None, "tool_calls": calls}
        self._as_meant[position + 1] = {"role": "tool", "tool_call_id": call_id, "content": text or ""}

    def _add_unfinished(self, events: Sequence[Event], reply: int, words: str | None) -> None:
        """The reply in which the episode ended stands whole, with any calls that it was too late for."""
        call = events[reply]
        assert type(call) is ModelCall and call.turn
        if reply != self._reply:
            self._open(events, reply, None)
            if words is not None:
                self._said(words)
        elif self._calls:
            self._calls[:] = assistant_message(call.turn)["tool_calls"]

    def _add_own_work(self, events: Sequence[Event], reply: int) -> None:
        """Graders do not get it: only the program says what its own tools did."""
        if not self._own_work:
            return
        last = self._own_work.last(events, self._shown) if reply == NONE else NONE
        for step in [*self._own_work.before(events, max(reply, last), self._shown), *[last] * (last != NONE)]:
            self._as_meant[len(self.messages)] = None
            self.messages.append(self._reply_at(events, step)[0] if isinstance(step, int) else step)

    def _reply_at(self, events: Sequence[Event], reply: int) -> tuple[Message, str]:
        """The message that is added next, and its text as it was written."""
        call = events[reply]
        assert type(call) is ModelCall and call.turn
        turn, self._shown = call.turn, max(reply, self._shown)
        self.timeline.append(Step(len(self.messages), round(turn.latency_s, 3), turn.usage.input, turn.usage.output))
        self.first_reply = reply if self.first_reply == NONE else self.first_reply
        return assistant_message(turn), turn.written or turn.text

    def _open(self, events: Sequence[Event], reply: int, text: str | None) -> Message:
        self._add_own_work(events, reply)
        message: Message = {"role": "assistant", "content": text}
        self.raw_reply = text or ""
        if reply != NONE:
            message, self.raw_reply = self._reply_at(events, reply)
        self._reply, self.last_words = reply, message["content"] or ""
        self.messages.append(message)
        return message
