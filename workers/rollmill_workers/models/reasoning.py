"""Tells a model's reasoning from its speech, where a server leaves both in the reply's text."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from rollmill_workers.models.turn import ToolCall, Turn

_HARMONY_END = "<|end|>"
"""It ends every kind of message, so by itself it says nothing."""
_CLOSERS = {
    **{f"<{name}>": f"</{name}>" for name in ("think", "thinking", "thought", "reasoning", "seed:think", "mm:think")},
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": _HARMONY_END,
}
_MARKER = re.compile("|".join(re.escape(mark) for pair in _CLOSERS.items() for mark in pair if mark != _HARMONY_END))
_FRAMING = re.compile(
    r"(?:<\|start\|>assistant)?<\|channel\|>(?:final|commentary)<\|message\|>|<\|start\|>assistant"
    r"|<\|(?:end|return|(?:START|END)_RESPONSE|(?:begin|end)_of_solution)\|>"
)
"""What some families write around the speech that follows reasoning."""
_CODE = re.compile(r"(?ms:^ *```[^`\n]*\n.*?^ *``` *$)|`[^`\n]+`")
_OPENING_QUOTE = re.compile(r"""(?:^|\s)[`"'“(*]+\Z""")
_CLOSING_QUOTE = re.compile(r"""[`"'”)*]""")
_IN_SENTENCE = re.compile(r"[\w,:] ")
_SENTENCE_GOES_ON = re.compile(r"[.,;:?!)]| [a-z(]|\Z")
_ABOUT_THE_MARKER = re.compile(r"[.,;:?!)]| (?:is|and|tags?|blocks?|marks|opens)\b")


class Parts(NamedTuple):
    speech: str
    thoughts: list[str]
    opener_missing: bool = False
    """The reply closed reasoning that it had not opened, so its template had."""

    def may_hold(self, calls: Sequence[ToolCall]) -> bool:
        """Whether a parser that read the whole reply may have found one of these calls in its reasoning."""
        return any(call.name in thought for call in calls for thought in self.thoughts)

    def blank(self, text: str) -> str:
        """The reply with its markers but not its reasoning, for a parser that expects the family's format."""
        for thought in self.thoughts:
            text = text.replace(thought.strip(), "", 1)
        return text


def left_open(prompt: str) -> str:
    """The marker with which a rendered prompt opens the reply's reasoning, if it does."""
    ending = prompt[-64:].rstrip()
    return next((opener for opener in _CLOSERS if ending.endswith(opener)), "")


def split(text: str, opened: str = "", *, cut: bool = False) -> Parts:
    """`opened` is what the prompt has left open. Reasoning that is never closed runs to the end."""
    if not (opened or _MARKER.search(text)):
        return Parts(text, [])
    text = opened + text
    speech: list[str] = []
    thoughts: list[str] = []
    named: set[str] = set()  # closers whose opener was only mentioned
    start = position = 0
    opener_missing = False
    while marker := _MARKER.search(text, position):
        position, closer = marker.end(), _CLOSERS.get(marker[0])
        if closer is None:
            if not (thoughts or marker[0] in named or _mentions_closer(text, marker)):
                thoughts.append(text[: marker.start()])
                start, opener_missing = position, True
        elif not (opened and not marker.start()) and _mentions_opener(text, start, marker, cut):
            named.add(closer)
        else:
            end = _closed_at(text, closer, position)
            speech.append(text[start : marker.start()])
            thoughts.append(text[position:end])
            start = position = end + len(closer)
    if not thoughts:
        return Parts(text, [])
    return Parts(unframed("".join(speech) + text[start:]).strip(), thoughts, opener_missing)


def only_quoted(text: str, calls: Sequence[ToolCall]) -> bool:
    """Whether each marker in a reply is part of an argument of its calls."""
    return bool(calls) and len(_MARKER.findall(text)) == sum(len(_MARKER.findall(call.arguments)) for call in calls)


def unframed(speech: str) -> str:
    return _FRAMING.sub("", speech)


def opening_marker(written: str) -> str | None:
    """The first marker in a reply."""
    return found[0] if (found := _MARKER.search(written)) else None


def separate(turn: Turn, parts: Parts) -> None:
    """Leave only speech in the turn's text."""
    if parts.thoughts:
        turn.written, turn.text = turn.text, parts.speech
        turn.reasoning = turn.reasoning or "\n\n".join(thought.strip() for thought in parts.thoughts).strip() or None


def _closed_at(text: str, closer: str, position: int) -> int:
    while (position := text.find(closer, position)) >= 0:
        if not _quoted(text, position, position + len(closer)):
            return position
        position += len(closer)
    return len(text)


def _mentions_opener(text: str, speech_start: int, marker: re.Match[str], cut: bool) -> bool:
    closed = text.find(_CLOSERS[marker[0]], marker.end()) >= 0
    introduced = closed and text.endswith(": ", 0, marker.start())
    if _is_literal(text, speech_start, marker) or (_follows_a_word(text, marker) and not introduced):
        return True
    goes_on = _SENTENCE_GOES_ON if marker.start() else _ABOUT_THE_MARKER
    return not (cut or closed) and marker.end() < len(text) and bool(goes_on.match(text, marker.end()))


def _mentions_closer(text: str, marker: re.Match[str]) -> bool:
    in_sentence = _follows_a_word(text, marker) and bool(_SENTENCE_GOES_ON.match(text, marker.end()))
    return in_sentence or _is_literal(text, 0, marker)


def _follows_a_word(text: str, marker: re.Match[str]) -> bool:
    return marker.start() > 1 and bool(_IN_SENTENCE.match(text, marker.start() - 2))


def _is_literal(text: str, speech_start: int, marker: re.Match[str]) -> bool:
    code = _CODE.finditer(text[speech_start:]) if "`" in text[speech_start : marker.start()] else ()
    return _quoted(text, *marker.span()) or any(s.start() < marker.start() - speech_start < s.end() for s in code)


def _quoted(text: str, start: int, end: int) -> bool:
    """Quotes that hug the marker, and are not the end of one quotation and the start of the next."""
    return bool(_CLOSING_QUOTE.match(text, end) and _OPENING_QUOTE.search(text, max(start - 8, 0), start))
