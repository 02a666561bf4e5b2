"""What a program has said at its end.

That is its stdout. Some frameworks log there, and a grader must not find the answer in a result that they repeat.
"""

import re
from collections.abc import Iterable

from rollmill_envs.content import as_text
from rollmill_workers.models.turn import Turn
from rollmill_workers.models.wire.codec import parse_arguments
from rollmill_workers.trial.events import ModelCall
from rollmill_workers.trial.record import Record

_LOG_LINES = 4
_TELLING_CHARS = 24


def final_reply(stdout: str, record: Record) -> str | None:
    words = stdout.strip()
    turns = [call.turn for call in record.events if type(call) is ModelCall and call.request and call.turn]
    for turn in reversed(turns):
        if words and turn.text.strip() == words:
            return turn.text
    if turns and _is_a_log(words, turns, map(as_text, record.contents())):
        words = _last_words(turns[-1])
    return words or None


def _is_a_log(stdout: str, turns: list[Turn], results: Iterable[str]) -> bool:
    """It has several lines, and repeats both a call of the model's and a result."""
    if len([line for line in stdout.splitlines() if line.strip()]) < _LOG_LINES:
        return False
    letters = _letters(stdout)

    def repeats(text: str) -> bool:
        return bool(start := _letters(text)[:_TELLING_CHARS]) and start in letters

    calls = [call for turn in turns for call in turn.calls]
    commands = [text for call in calls for text in _arguments(call.arguments) if len(text) >= _TELLING_CHARS]
    commands += [turn.text for turn in turns[:-1] if len(turn.text) >= _TELLING_CHARS]  # calls written as code
    return (any(call.name in stdout for call in calls) or any(map(repeats, commands))) and any(map(repeats, results))


def _last_words(turn: Turn) -> str:
    """Frameworks often end on a tool of their own, which takes the answer."""
    return "\n".join(filter(None, [turn.text, *(text for call in turn.calls for text in _arguments(call.arguments))]))


def _arguments(text: str) -> list[str]:
    return list(map(str, (parse_arguments(text) or {}).values()))


def _letters(text: str) -> str:
    """Without the frames, colours and line breaks that a log adds."""
    return re.sub(r"\x1b\[[\d;]*m|\W", "", text)
