"""System messages and tool schemas, held once however many trials send them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import msgspec

from rollmill_envs.protocol import Prompt
from rollmill_envs.state.values import freeze
from rollmill_workers.models.wire.codec import encode
from rollmill_workers.trial.events import digest_of


@dataclass(frozen=True, eq=False)
class Toolset:
    schemas: tuple[Mapping[str, Any], ...]
    """Read-only at every depth, since agents are handed these very objects."""
    digest: int


@dataclass(frozen=True, eq=False)
class SharedPrompt(Prompt):
    digest: int = 0


@lru_cache(maxsize=1024)
def _toolset(encoded: bytes) -> Toolset:
    schemas = msgspec.json.decode(encoded)
    return Toolset(tuple(map(freeze, schemas)), digest_of(schemas))


def toolset_of(schemas: Sequence[Mapping[str, Any]]) -> Toolset:
    return _toolset(encode(list(schemas)))


NO_TOOLS = toolset_of(())


@lru_cache(maxsize=4096)
def shared_prompt(system: tuple[str, ...], tools: Toolset) -> SharedPrompt:
    return SharedPrompt(system, tools.schemas, digest_of(system, tools.digest))
