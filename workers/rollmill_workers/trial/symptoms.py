"""Signs in one trial that the server is set up wrongly, which would otherwise pass for a weak model."""

import re
from collections.abc import Sequence

from rollmill_workers.models.chat import Chat, MessageChat
from rollmill_workers.models.turn import Turn
from rollmill_workers.trial.prompts import Toolset

TRUNCATED_PROMPT, CALLS_AS_TEXT, NO_TOOL_CALLED = "truncated_prompt", "calls_as_text", "no_tool_called"

_MOST_BYTES_A_TOKEN = 8
"""Prose has about four, and JSON fewer."""
_LEAST_BYTES = 4096
_CALL_MARKUP = re.compile(
    r"<tool_call>|\[TOOL_CALLS\]|<function[= ]|<function_calls>|<\|python_tag\|>|to=functions\.|<.tool.calls?.begin.>"
)
_CALL_AS_JSON = re.compile(r'"name"\s*:\s*"([^"]+)"\s*,\s*"(?:arguments|parameters)"\s*:')


def looks_truncated(chat: Chat, turn: Turn, earlier: Turn | None) -> bool:
    """Whether the server counted too few tokens for a prompt, which extends that of `earlier`."""
    tokens = turn.usage.input
    if not tokens or isinstance(chat, MessageChat) or chat.size < _LEAST_BYTES:
        return False
    if earlier and (earlier.reasoning or earlier.native):  # reasoning that is sent back may rightly be dropped
        return False
    if earlier and tokens <= (earlier.usage.input or 0):
        return True
    return chat.size > _MOST_BYTES_A_TOKEN * tokens and not any(b"base64" in piece for piece in chat.pieces)


def why_no_tool(turns: Sequence[Turn], tools: Toolset) -> str | None:
    """For a failed trial in which no tool ran."""
    names = {schema["function"]["name"] for schema in tools.schemas}
    if not names:
        return None
    written = (_CALL_MARKUP.search(turn.text) or names.intersection(_CALL_AS_JSON.findall(turn.text)) for turn in turns)
    return CALLS_AS_TEXT if any(written) else NO_TOOL_CALLED
