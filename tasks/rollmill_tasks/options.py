"""The options of a suite or an agent: the parameters of its function, validated against their types."""

import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollmill_envs.errors import InputError
from rollmill_envs.hints import did_you_mean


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


def anchored(values: Mapping[str, Any], base_dir: Path) -> dict[str, Any]:
    """As plain data for another process, with paths made absolute."""
    from pydantic_core import to_jsonable_python

    return {name: to_jsonable_python(absolute(value, base_dir), fallback=str) for name, value in values.items()}


def absolute(value: Any, base_dir: Path) -> Any:
    if isinstance(value, Path):
        return Path(os.path.abspath(base_dir / value.expanduser()))
    return [absolute(item, base_dir) for item in value] if isinstance(value, list | tuple) else value


def _convert(owner: str, option: inspect.Parameter, value: Any) -> Any:
    from pydantic import ConfigDict, TypeAdapter, ValidationError

    config = ConfigDict(coerce_numbers_to_str=True, arbitrary_types_allowed=True)
    try:
        return TypeAdapter(tuple[option.annotation], config=config).validate_python((value,))[0]  # type: ignore[name-defined]
    except ValidationError as error:
        problems = "; ".join(
            # A part with a bracket is the name of a union's alternative.
            " ".join([*(str(part) for part in problem["loc"][1:] if "[" not in str(part)), problem["msg"]])
            for problem in error.errors(include_url=False)
        )
        raise InputError(f"{owner} cannot take {option.name}: {value!r}. {problems}.") from None
