"""A sweep's secrets. A run stores its sweep, so they are written as `${NAME}`, and never spelled out."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rollmill.sweep.shorthand import ROLES
from rollmill_envs.references import REFERENCE, escape, referenced
from rollmill_envs.secret_filter import is_stand_in
from rollmill_tasks.origin import KeyPath, Origin

_USUAL_VARIABLES = (
    "OPENAI_API_KEY",
    "ANTHROPIC_API_KEY",
    "GEMINI_API_KEY",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "RAY_AUTH_TOKEN",
    "ROLLMILL_TOKEN",
)
_ENTRY_KEYS = ("use", "name", "tasks", "limit", "faults")
_REAL_KEY_CHARS = 16
"""A shorter key may be a stand-in that is also, say, the model's name."""

_PROVIDER_KEY = re.compile(r"(?:^|[/=\s])(?:(?:sk-|xai-|AIza)(?=[\w-]*[0-9A-Z])[\w-]{16}|(?:gsk|hf)_[A-Za-z0-9]{16})")
_IN_A_URL = re.compile(
    r"://[^/\s:@]*:([^/\s@]+)@|[?&][\w.-]*(?:key|token|secret|passw|auth|sig|code|credential)[\w.-]*=([^&#\s]+)", re.I
)
_CREDENTIAL_NAME = re.compile(
    r"(?:.*[_-])?(?:password|passwd|authorization|cookie|api[_-]?key|(?:secret|access|subscription)[_-]key"
    r"|client[_-]secret|(?:access|api|auth|bearer|refresh)[_-]token)",
    re.I,
)
_SCHEME = re.compile(r"^(?:bearer|basic|token)\s*", re.I)


def holds_credentials(text: str, counts: Callable[[str], bool]) -> bool:
    """Whether it has a provider's key, or a URL with a password or a key whose value `counts`."""
    in_urls = (password or key for password, key in _IN_A_URL.findall(text)) if "://" in text else ()
    return bool(_PROVIDER_KEY.search(text)) or any(map(counts, in_urls))


def secret_variables(sweep: Mapping[str, Any]) -> tuple[str, ...]:
    """Those that the sweep names, whether or not this run reads them, and the usual ones that are set."""
    names = [name for path, value in _leaves(sweep) if _takes_references(path) for name in referenced(value)]
    return tuple(dict.fromkeys([*_key_variables(sweep), *names]))


def _key_variables(sweep: Mapping[str, Any]) -> Iterator[str]:
    yield from (name for name in _USUAL_VARIABLES if name in os.environ)
    for path, value in _leaves(sweep):
        if {"api_key_env", "pass_env", "token_env"} & {*_setting(path)}:
            yield value


def without_spelled_secrets(sweep: dict[str, Any], origin: Origin, stored: Mapping[str, Any]) -> dict[str, Any]:
    """The sweep with `${NAME}` for the value of each of its keys. Any other evident secret is refused.

    What the run has `stored` already stays, so that it can be resumed.
    """
    passed = {text for _, text in _leaves(stored)}
    values = ((os.environ.get(name, "").strip(), name) for name in _key_variables(sweep))
    # A variable that is passed on to an MCP server may also be a folder or a URL.
    keys = {key: name for key, name in values if len(key) >= _REAL_KEY_CHARS and not re.match(r"/|\w+://", key)}

    def checked(path: KeyPath, text: str) -> str:
        if text in passed:
            return text
        for key, name in keys.items():
            if any(key in str(part) for part in path):
                raise origin.error(path[:1], f"has the value of {name} in a name or label. Write ${{{name}}} instead.")
            if key in text and not _takes_references(path):
                raise origin.error(path, f"holds the value of {name}, and would be stored with the run. Remove it.")
            text = text.replace(key, f"${{{name}}}")
        if _takes_references(path) and _is_evident(path, REFERENCE.sub("", text)):
            fix = "Put it in an environment variable, and write ${NAME} in its place."
            place = path[:2] if path[0] == "matrix" else path  # a label may be the value itself
            raise origin.error(place, f"seems to hold a key or password, and would be stored with the run. {fix}")
        return text

    safe = _with_texts(sweep, checked)
    return sweep if _leaves(safe) == _leaves(sweep) else dict(safe)


def as_plain_text(sweep: dict[str, Any]) -> dict[str, Any]:
    """A stored sweep of format 1, in which `${NAME}` meant nothing."""
    return dict(_with_texts(sweep, lambda path, text: escape(text) if _takes_references(path) else text))


def _is_evident(path: KeyPath, text: str) -> bool:
    if _CREDENTIAL_NAME.fullmatch(_setting(path)[-1]) and not is_stand_in(_SCHEME.sub("", text)):
        return True
    return holds_credentials(text, lambda value: not is_stand_in(value))


def _setting(path: KeyPath) -> list[str]:
    """The setting at a place in the sweep, as an axis would name it."""
    match path:
        case ("matrix", axis, _, *rest) | ("arms", _, axis, *rest):
            path = (*str(axis).split("."), *rest)
        case ("suites", _, *rest):
            path = ("suite", *rest)
    return [part for part in path if isinstance(part, str)]


def _takes_references(path: KeyPath) -> bool:
    match _setting(path):
        case ["suite", option, *_]:
            return option not in _ENTRY_KEYS
        case ["endpoints", _, setting, *_]:
            return setting in ("base_url", "headers", "api_key_command")
        case ["agent", "options" | "env", *_]:
            return True
        case [role, *rest]:
            return role in ROLES and "extra_body" in rest
    return False


def _with_texts(value: Any, change: Callable[[KeyPath, str], str], path: KeyPath = ()) -> Any:
    if type(value) is dict:
        return {key: _with_texts(inner, change, (*path, key)) for key, inner in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_with_texts(inner, change, (*path, at)) for at, inner in enumerate(value))
    return change(path, value) if isinstance(value, str) else value


def _leaves(sweep: Mapping[str, Any]) -> list[tuple[KeyPath, str]]:
    found: list[tuple[KeyPath, str]] = []

    def note(path: KeyPath, text: str) -> str:
        found.append((path, text))
        return text

    _with_texts(sweep, note)
    return found
