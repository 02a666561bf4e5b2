"""The public API, pinned in `public_api.txt`.

After a change that is meant, run `python -m tests.test_public_api`, commit the new file, and say in CHANGELOG.md what
users must change.
"""

import dataclasses
import difflib
import inspect
import re
from pathlib import Path
from typing import Literal, get_args, get_origin

import msgspec
import pydantic
import typer

import rollmill
from rollmill.cli import COMMANDS, _application

PINNED = Path(__file__).with_name("public_api.txt")
CALLED_BY_PYTHON = ("__call__", "__enter__", "__aenter__", "__iter__", "__aiter__", "__getitem__", "__len__")


class Shown(str):
    __repr__ = str.__str__


def is_ours(thing):
    return thing.__module__.startswith("rollmill")


def signature(function):
    """Names, kinds and defaults. Annotations are left out, since each version of Python prints them differently."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        if default is not parameter.empty and not isinstance(default, str | float | int | tuple | list | dict | None):
            default = Shown("...")
        if parameter.name not in ("self", "cls"):
            parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters))


def describe_function(name, function):
    return f"{'async ' * inspect.iscoroutinefunction(function)}def {name}{signature(function)}"


def settings_of(annotation):
    """The pydantic models that a field's type names."""
    if isinstance(annotation, type) and issubclass(annotation, pydantic.BaseModel):
        yield annotation
    for argument in getattr(annotation, "__args__", ()):
        yield from settings_of(argument)


def describe_settings(model, indent="    "):
    for name, field in model.model_fields.items():
        default = repr(field.default) if isinstance(field.default, str | float | int | None) else "..."
        yield f"{indent}{field.alias or name}{'' if field.is_required() else f' = {default}'}"
        for nested in settings_of(field.annotation):
            yield from describe_settings(nested, indent + "    ")


def describe_class(name, cls):
    if issubclass(cls, BaseException):
        public = (base.__name__ for base in cls.__mro__[1:] if not is_ours(base) or base.__name__ in rollmill.__all__)
        yield f"class {name}({next(public)})"
        return
    if issubclass(cls, pydantic.BaseModel):
        yield f"class {name}"
        yield from describe_settings(cls)
        return
    built = dataclasses.is_dataclass(cls) or issubclass(cls, msgspec.Struct | tuple)
    takes_arguments = built or (inspect.isfunction(cls.__init__) and is_ours(cls.__init__))
    yield f"class {name}{signature(cls) if takes_arguments else ''}"
    parameters = inspect.signature(cls).parameters if built else ()
    members = {}
    for base in filter(is_ours, reversed(cls.__mro__)):
        members |= dict.fromkeys(inspect.get_annotations(base)) | vars(base)
    for member, value in sorted(members.items()):
        if member in CALLED_BY_PYTHON or not (member.startswith("_") or member in parameters):
            value = getattr(value, "__func__", value)
            yield f"    {describe_function(member, value) if inspect.isfunction(value) else member}"


def describe_command(words, command):
    if subcommands := getattr(command, "commands", None):
        for name, subcommand in subcommands.items():
            yield from describe_command(f"{words} {name}", subcommand)
        return
    yield words
    for parameter in command.params:
        is_option = parameter.param_type_name == "option"
        line = ", ".join([*parameter.opts, *parameter.secondary_opts]) if is_option else parameter.name.upper()
        if get_origin(annotation := parameter.type_descriptor.annotation) is Literal:
            line += f" {{{','.join(get_args(annotation))}}}"
        elif is_option and not parameter.is_flag:
            line += " VALUE"
        line += "..." * (parameter.multiple or parameter.nargs == -1)
        if parameter.required:
            line += " (required)"
        elif parameter.default not in (None, (), []):
            line += f" = {parameter.default}"
        yield f"    {line}"


def describe():
    yield "# Written by `python -m tests.test_public_api`."
    for name in sorted({"open", *rollmill.__all__}):
        thing = getattr(rollmill, name)
        yield ""
        if inspect.isclass(thing):
            yield from describe_class(name, thing)
        else:
            yield describe_function(name, thing) if inspect.isfunction(thing) else name
    for name in COMMANDS:
        yield ""
        yield from describe_command(f"rollmill {name}", typer.main.get_command(_application(name)).commands[name])
    yield ""
    yield f"rollmill {' '.join(option.opts[0] for option in typer.main.get_command(_application('')).params)}"


def test_the_public_api_is_as_pinned():
    changes = "\n".join(
        difflib.unified_diff(PINNED.read_text().splitlines(), list(describe()), "pinned", "now", lineterm="")
    )
    assert not changes, f"If this is meant, run `python -m tests.test_public_api`.\n{changes}"


def test_type_checkers_see_the_same_names():
    declared = re.findall(r"import (\w+) as \1$", Path(rollmill.__file__).read_text(), re.M)
    assert sorted(declared) == sorted({"open", *rollmill.__all__})


if __name__ == "__main__":
    PINNED.write_text("\n".join(describe()) + "\n")
