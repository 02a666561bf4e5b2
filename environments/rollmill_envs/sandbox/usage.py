"""The memory of this process's sandboxes, which its own figure leaves out."""

held: dict[object, int] = {}
"""Bytes, by the part of a sandbox that last measured them."""


def sandboxes_bytes() -> int:
    return sum(list(held.values()))
