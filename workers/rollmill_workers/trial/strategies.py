"""How an agent is told of its tools and calls them: natively, or as text in the act and react styles."""

import json
from typing import Any
from weakref import WeakKeyDictionary

import msgspec

from rollmill_envs.protocol import Prompt, SuiteInfo
from rollmill_workers.settings import AgentSettings

RESPOND = "respond"
RESULT_PREFIX = "API output: "

_ACTION = """Action:
{"name": <the tool's name>, "arguments": <a JSON object>}

The action must be valid JSON, and nothing may follow it. To speak to the user, use
{"name": "respond", "arguments": {"content": <your words>}}. A tool's result comes back after "API output:".
"""
_FORMATS = {
    "act": f"\n# Format\nTake one action in each reply, in this form:\n\n{_ACTION}",
    "react": f"\n# Format\nThink, then take one action, in this form:\n\nThought:\n<one line of reasoning>\n{_ACTION}",
}


class Prompter:
    """Turns a suite's prompt into an arm's, once for each prompt object so that its encoding is shared."""

    def __init__(self, settings: AgentSettings, suite: SuiteInfo) -> None:
        self._system = settings.system
        self._format = suite.strategies.get(settings.strategy) or _FORMATS.get(settings.strategy)
        self._made: WeakKeyDictionary[Prompt, Prompt] = WeakKeyDictionary()

    def adapt(self, prompt: Prompt) -> Prompt:
        if self._system is None and self._format is None:
            return prompt
        if prompt not in self._made:
            first, *rest = prompt.system or ("",)
            system = [first if self._system is None else self._system.replace("{system}", first), *rest]
            if self._format:
                system[-1] += f"\n#Available tools\n{json.dumps(prompt.tools)}{self._format}"
            self._made[prompt] = Prompt(tuple(filter(None, system)), () if self._format else prompt.tools)
        return self._made[prompt]


def parse_arguments(text: str) -> dict[str, Any] | None:
    """None unless the text is a JSON object. Empty text means no arguments."""
    try:
        arguments = msgspec.json.decode(text.strip() or "{}")
    except (ValueError, RecursionError):
        return None
    return arguments if isinstance(arguments, dict) else None


def parse_action(reply: str) -> tuple[str, dict[str, Any]] | None:
    """The action after the last `Action:`. Text that is not JSON is said to the user; other JSON gives None."""
    text = reply.rpartition("Action:")[2].strip()
    try:
        action = msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return RESPOND, {"content": text}
    match action:
        case {"name": "respond", "arguments": {"content": str()} as arguments}:
            return RESPOND, arguments
        case {"name": str(name), "arguments": dict(arguments)} if name != RESPOND:
            return name, arguments
    return None
