"""Seeded tool faults, an ablation axis for every suite."""

from rollmill_envs.digest import digest
from rollmill_envs.protocol import Observation
from rollmill_workers.settings import Faults

FAULTS = {
    "transient": Observation("Error: 503 Service Unavailable. The request was not processed.", error=True),
    "timeout": Observation("Error: the request timed out. It may or may not have taken effect.", error=True),
    "rate_limit": Observation("Error: 429 Too Many Requests. Try again shortly.", error=True),
}


def draw_fault(faults: Faults, seed: int, call_number: int) -> str | None:
    """The same for every arm and on every replay."""
    chance = int(digest(f"fault {seed} {call_number}".encode())[:8], 16) / 2**32
    for name in FAULTS:
        chance -= getattr(faults, name)
        if chance < 0:
            return name
    return None
