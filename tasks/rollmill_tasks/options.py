"""The options of a suite or an agent: the parameters of its function, validated against their types."""

import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollmill_envs.errors import InputError
from rollmill_envs.hints import did_you_mean
from rollmill_envs.references import expand, needs_expanding
from rollmill_envs.secret_filter import hide_in_error


def validated(
    owner: str, parameters: Mapping[str, inspect.Parameter], options: Mapping[str, Any], where: str
) -> dict[str, Any]:
    """`owner` starts a sentence, and `where` says where a missing option goes."""
    for name in options:
        if name not in parameters:
            known = f"Its options are {', '.join(parameters)}." if parameters else "It takes none."
            raise InputError(f"{owner} has no option {name!r}.{did_you_mean(name, parameters)} {known}")
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in options:
            raise InputError(f"{owner} needs the option {name!r}. Add it {where}.")
    return {name: _convert(owner, parameters[name], value) for name, value in options.items()}


def with_references(values: Mapping[str, Any], written: Mapping[str, Any]) -> dict[str, Any]:
    """Validated options, but as written where they refer to a variable. These may be stored and digested."""
    return {name: written[name] if needs_expanding(written[name]) else value for name, value in values.items()}


def anchored(values: Mapping[str, Any], written: Mapping[str, Any], base_dir: Path) -> dict[str, Any]:
    """As plain data for another process, which reads variables itself. Paths are filled in and made absolute."""
    from pydantic_core import to_jsonable_python

    paths = {name: value for name, value in values.items() if _is_path(value)}
    values = with_references(values, written) | paths
    return {name: to_jsonable_python(absolute(value, base_dir), fallback=str) for name, value in values.items()}


def _is_path(value: Any) -> bool:
    return any(map(_is_path, value)) if isinstance(value, list | tuple) else isinstance(value, Path)


def absolute(value: Any, base_dir: Path) -> Any:
    if isinstance(value, Path):
        return Path(os.path.abspath(base_dir / value.expanduser()))
    return [absolute(item, base_dir) for item in value] if isinstance(value, list | tuple) else value


def _convert(owner: str, option: inspect.Parameter, value: Any) -> Any:
    from pydantic import ConfigDict, SecretBytes, SecretStr, TypeAdapter, ValidationError

    try:
        filled = expand(value)
    except InputError as error:
        raise InputError(f"{owner} cannot take {option.name}: {error}") from None
    config = ConfigDict(coerce_numbers_to_str=True, arbitrary_types_allowed=True)
    try:
        converted = TypeAdapter(tuple[option.annotation], config=config).validate_python((filled,))[0]  # type: ignore[name-defined]
    except ValidationError as error:
        problems = "; ".join(
            # A part with a bracket is the name of a union's alternative.
            " ".join([*(str(part) for part in problem["loc"][1:] if "[" not in str(part)), problem["msg"]])
            for problem in error.errors(include_url=False)
        )
        raise InputError(f"{owner} cannot take {option.name}: {value!r}. {hide_in_error(problems)}.") from None
    if isinstance(converted, SecretStr | SecretBytes) and not needs_expanding(value):
        fix = "Put it in an environment variable, and write ${NAME} in its place."
        raise InputError(f"{owner} declares {option.name} a secret, and options are stored with the run. {fix}")
    return converted
