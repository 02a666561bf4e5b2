"""`${NAME}` in a sweep stands for a variable's value, which is a secret. `$${` is a plain `${`."""

import os
import re
from collections.abc import Callable
from typing import Any

from rollmill_envs.errors import InputError
from rollmill_envs.secret_filter import add_secret

REFERENCE = re.compile(r"\$\$\{|\$\{([A-Za-z_][A-Za-z0-9_]*)\}")


def map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Plain data with each text changed, apart from the keys of mappings."""
    if isinstance(value, str):
        return value if (changed := change(value)) == value else changed
    if type(value) is dict:
        return {key: map_texts(inner, change) for key, inner in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_texts(inner, change) for inner in value)
    return value


def _found(value: Any) -> list[str]:
    found: list[str] = []

    def look(text: str) -> str:
        found.extend(REFERENCE.findall(text))
        return text

    map_texts(value, look)
    return found


def referenced(value: Any) -> list[str]:
    """The variables that plain data refers to."""
    return list(dict.fromkeys(filter(None, _found(value))))


def needs_expanding(value: Any) -> bool:
    return bool(_found(value))


def expand(value: Any, *, required: bool = True) -> Any:
    """Fill in the references. Unless `required`, one whose variable is not set stays as it is."""

    def filled(match: re.Match[str]) -> str:
        if (name := match[1]) is None:
            return "${"
        if found := os.environ.get(name, "").strip():
            add_secret(name, found)
        elif required:
            raise InputError(f"{name} is not set. Run `export {name}=...`, or write ${match[0]} for the text itself.")
        return found or match[0]

    return map_texts(value, lambda text: REFERENCE.sub(filled, text)) if needs_expanding(value) else value


def escape(value: Any) -> Any:
    """What `expand` turns into this very value."""
    return map_texts(value, lambda text: text.replace("${", "$${"))
