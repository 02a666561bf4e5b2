"""What a code object does, apart from where it was written, and which outside variables it uses."""

import dis
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType
from typing import Any

from rollmill_envs.digest import digest
from rollmill_envs.identity.source import syntax_digest

Reference = tuple[str, ...]
"""A variable and the attributes taken from it."""

Import = tuple[str, int, tuple[str, ...]]
"""The module, level and names of an import statement."""

_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_MUTATORS = frozenset({
    "add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem", "popleft", "put",
    "remove", "setdefault", "update",
})  # fmt: skip
_ITEM_WRITES = ("STORE_SUBSCR", "DELETE_SUBSCR")


@dataclass(frozen=True)
class Summary:
    digest: str
    reads: tuple[Reference, ...]
    writes: tuple[Reference, ...]
    """Assigned to, or changed in place."""
    imports: tuple[Import, ...]


@lru_cache(maxsize=4096)
def summarise(code: CodeType) -> Summary:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    reads: list[Reference] = []
    writes: list[Reference] = []
    imports: list[Import] = []
    for at, step in enumerate(steps):
        if isinstance(step.argval, CodeType):
            inner = summarise(step.argval)
            reads += [name for name in inner.reads if name[0] not in code.co_cellvars]
            writes += [name for name in inner.writes if name[0] not in code.co_cellvars or name[0] == "self"]
            imports += inner.imports
        elif step.opname == "IMPORT_NAME":
            imports.append((step.argval, steps[at - 2].argval, steps[at - 1].argval or ()))
        elif step.opname == "STORE_GLOBAL" or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars):
            writes.append((step.argval,))
        elif (name := _loaded_variable(step, code)) and name != "__class__":
            reference, end = _with_attributes(name, steps, at + 1)
            reads.append(reference)
            writes += _written(reference, steps[end:])
    shape = [code.co_argcount, code.co_kwonlyargcount, code.co_varnames, code.co_exceptiontable]
    listing = [(step.opname, _operand(step)) for step in steps]
    # Sorted, since the order of instructions differs between versions of Python.
    return Summary(
        syntax_digest(code) or digest([shape, listing]),
        tuple(sorted(set(reads))),
        tuple(writes),
        tuple(sorted(imports)),
    )


def _operand(step: dis.Instruction) -> Any:
    value = step.argval
    if isinstance(value, CodeType):
        return summarise(value).digest
    return sorted(map(ascii, value)) if isinstance(value, frozenset) else ascii(value)


def _loaded_variable(step: dis.Instruction, code: CodeType) -> str | None:
    name = step.argval[-1] if "FAST_LOAD_FAST" in step.opname else step.argval
    if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") or (step.opname == "LOAD_DEREF" and name in code.co_freevars):
        return str(name)
    return "self" if name == "self" and ("LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF") else None


def _with_attributes(name: str, steps: list[dis.Instruction], at: int) -> tuple[Reference, int]:
    reference = [name]
    while steps[at].opname in _ATTRIBUTE:
        reference.append(steps[at].argval)
        at += 1
    return tuple(reference), at


def _written(reference: Reference, after: list[dis.Instruction]) -> list[Reference]:
    """What is written by the expression that starts with `reference`, going by the instructions that follow."""
    if len(reference) > 1 and reference[-1] in _MUTATORS:
        return [reference[:-1]]
    if after[0].opname == "STORE_ATTR":
        return [(*reference, after[0].argval)]
    if after[0].opname == "COPY" and after[1].opname == "LOAD_ATTR":
        return [(*reference, after[1].argval)]
    depth = 0
    """How many values lie above the referenced one on the stack."""
    for step in after:
        if depth == 1 and (step.opname in _ITEM_WRITES or (step.opname == "COPY" and step.arg == 2)):
            return [reference]
        if depth == 0 and step.opname in _ATTRIBUTE:
            return [reference] if step.argval in _MUTATORS else []
        depth += dis.stack_effect(step.opcode, step.arg, jump=False)
        is_item = step.opname == "BINARY_SUBSCR" or step.argrepr == "[]"
        if depth < 0 or (depth == 0 and not is_item):
            break
    return []
