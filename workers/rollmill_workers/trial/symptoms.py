"""Signs in one trial that the server is set up wrongly, which would otherwise pass for a weak model."""

import re
from collections.abc import Sequence

from rollmill_workers.models.chat import Chat, MessageChat
from rollmill_workers.models.reasoning import opening_marker
from rollmill_workers.models.turn import Turn
from rollmill_workers.models.wire.codec import as_bytes
from rollmill_workers.trial.prompts import Toolset

TRUNCATED_PROMPT, CALLS_AS_TEXT, NO_TOOL_CALLED = "truncated_prompt", "calls_as_text", "no_tool_called"
REQUESTED_REASONING = "requested_reasoning"

_MOST_BYTES_A_TOKEN = 8
"""Prose has about four, and JSON fewer."""
_LEAST_BYTES = 4096
_CALL_MARKUP = re.compile(
    r"<tool_call>|\[TOOL_CALLS\]|<function[= ]|<function_calls>|<\|python_tag\|>|to=functions\.|<.tool.calls?.begin.>"
)
_CALL_AS_JSON = re.compile(r'"name"\s*:\s*"([^"]+)"\s*,\s*"(?:arguments|parameters)"\s*:')
_CALL_AS_PYTHON = re.compile(r"\[(\w+)\(")


def looks_truncated(chat: Chat, turn: Turn, earlier: Turn | None) -> bool:
    """Whether the server counted too few tokens for a prompt, which extends that of `earlier`."""
    tokens = turn.usage.input
    if not tokens or isinstance(chat, MessageChat) or chat.size < _LEAST_BYTES:
        return False
    if earlier and (earlier.reasoning or earlier.native):  # reasoning that is sent back may rightly be dropped
        return False
    if earlier and tokens <= (earlier.usage.input or 0):
        return True
    return chat.size > _MOST_BYTES_A_TOKEN * tokens and not any(b"base64" in part for part in as_bytes(chat.pieces))


def asks_for_reasoning(prompts: Sequence[object], raw_reply: str) -> bool:
    """Whether the prompt names a marker that was taken out of the reply, and so may be what a grader looks for."""
    marker = opening_marker(raw_reply)
    return marker is not None and any(marker in str(prompt) for prompt in prompts)


def why_no_tool(turns: Sequence[Turn], tools: Toolset) -> str | None:
    """For a failed trial in which none of the suite's tools ran. An agent may have tools of its own."""
    names = {schema["function"]["name"] for schema in tools.schemas}
    if not names or any(turn.calls for turn in turns):
        return None
    text = "\n".join(turn.text for turn in turns)
    named = [*_CALL_AS_JSON.findall(text), *_CALL_AS_PYTHON.findall(text)]
    return CALLS_AS_TEXT if _CALL_MARKUP.search(text) or names.intersection(named) else NO_TOOL_CALLED
