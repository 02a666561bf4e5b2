"""Where typed input came from, so that each complaint about it names the place and the likely fix."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from rollmill_envs.errors import InputError
from rollmill_envs.hints import did_you_mean
from rollmill_envs.secret_filter import hide

KeyPath = tuple[str | int, ...]
Model = TypeVar("Model", bound=BaseModel)

_MOST_LISTED = 12


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence, with a space before it, that offers the nearest known word or else lists them."""
    choices = sorted(known)
    if nearest := did_you_mean(word[:200], choices):
        return nearest
    more = ", ..." * (len(choices) > _MOST_LISTED)
    return f" Choose from: {', '.join(choices[:_MOST_LISTED])}{more}." if choices else ""


@dataclass
class Origin:
    name: str = ""
    """A file's path; empty for data built in Python."""
    lines: dict[KeyPath, int] = field(default_factory=dict)
    overridden: set[KeyPath] = field(default_factory=set)
    """Paths whose values were given apart from the file."""

    def place(self, path: KeyPath) -> str:
        dotted = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")
        prefixes = [path[:length] for length in range(len(path), 0, -1)]
        if any(prefix in self.overridden for prefix in prefixes):
            return f"{dotted} (as overridden)"
        line = next((f":{self.lines[prefix]}" for prefix in prefixes if prefix in self.lines), "")
        return ": ".join(part for part in (self.name + line, dotted) if part)

    def error(self, path: KeyPath, message: str) -> InputError:
        return InputError(": ".join(part for part in (self.place(path), message) if part))

    @contextmanager
    def blame(self, path: KeyPath) -> Iterator[None]:
        """Put the place before the message of any InputError raised inside."""
        try:
            yield
        except InputError as error:
            raise self.error(path, hide(str(error))) from None

    def validate(self, model: type[Model], data: Any, at: KeyPath = (), context: Any = None) -> Model:
        """Check `data`, found at `at`. Messages quote no values, since any of them may be a pasted key."""
        try:
            return model.model_validate(data, context=context)
        except ValidationError as invalid:
            problems: dict[KeyPath, str] = {}
            # A mistyped key is the cause of the missing one, so it comes first.
            for error in sorted(invalid.errors(), key=lambda error: error["type"] != "extra_forbidden"):
                path, message = _explain(model, error)
                problems.setdefault(at + path, message)
            listed = [str(self.error(path, message)) for path, message in list(problems.items())[:_MOST_LISTED]]
            raise InputError("\n".join(listed)) from None


def _explain(model: type[BaseModel], error: ErrorDetails) -> tuple[KeyPath, str]:
    path = error["loc"]
    match error["type"]:
        case "extra_forbidden":
            return path, "unknown key." + suggest(str(path[-1]), _fields_at(model, path[:-1]))
        case "missing":
            return path, "is required."
        case "model_type" | "dict_type":
            message = "should be a mapping of `key: value` pairs, with a space after each colon"
            if error["type"] == "model_type":
                message += f". Its keys are {', '.join(_fields_at(model, path))}"
        case "list_type" | "tuple_type":
            message = "should be a list, such as [a, b]"
        case _:
            message = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    # Pydantic ends the path of a union with the alternative that it tried.
    return tuple(part for part in path if part != "str" and "[" not in str(part)), f"{message}."


def _fields_at(model: type[BaseModel], path: KeyPath) -> Mapping[str, Any]:
    for part in path:
        if isinstance(part, str) and part in model.model_fields:
            model = model_in(model.model_fields[part].annotation) or model
    return model.model_fields


def model_in(annotation: Any) -> type[BaseModel] | None:
    """The model that a field holds, alone or in a container."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(model_in, get_args(annotation))), None)
