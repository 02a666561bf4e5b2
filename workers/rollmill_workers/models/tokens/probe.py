"""A made-up call, with which a chat template and a parser are tried before any score depends on them."""

from typing import Any

from rollmill_envs.protocol import Message
from rollmill_workers.models.turn import Turn, call_as_dict
from rollmill_workers.models.wire.codec import encode, parse_arguments

NAME, SPEECH, RESULT = "probe_tool", "It is 3, or so.", "Probe result 7."
LEFT_OUT = "the chat template leaves out tool calls or their results"
NOT_READ_BACK = "the server does not read back this call, as its chat template writes it"

_ARGUMENTS = {"text": 'It\'s "é",\nor so', "code": "75001", "count": 3, "sure": False, "items": [{"key": "a"}]}
_TYPES = {"text": "string", "code": "string", "count": "integer", "sure": "boolean", "items": "array"}
_PARAMETERS: dict[str, Any] = {name: {"type": kind, "description": name} for name, kind in _TYPES.items()}
_PARAMETERS["items"]["items"] = {"type": "object", "properties": {"key": {"type": "string"}}}
_FUNCTION = {"name": NAME, "description": "Probe.", "parameters": {"type": "object", "properties": _PARAMETERS}}
_CALL = call_as_dict("c00000000", NAME, encode(_ARGUMENTS).decode())

TOOLS = ({"type": "function", "function": _FUNCTION},)
ASKED: Message = {"role": "user", "content": "Go."}
SPEAKING: Message = {"role": "assistant", "content": SPEECH}
CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
ANSWERED: list[Message] = [
    ASKED,
    CALLING,
    {"role": "tool", "tool_call_id": _CALL["id"], "name": NAME, "content": RESULT},
]


def is_call(turn: Turn) -> bool:
    return [(call.name, parse_arguments(call.arguments)) for call in turn.calls] == [(NAME, _ARGUMENTS)]


def drops_tools(answered: str) -> bool:
    """From a rendering of `ANSWERED`. A server can do without old calls, since their sampled ids stay in the prompt."""
    return NAME not in answered or RESULT not in answered
