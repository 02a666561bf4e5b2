"""How the simulated model plays, and how its server treats requests."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, NonNegativeFloat

from rollmill_workers.settings import Chance, Chances, Limits, Settings


class ServerFaults(Chances):
    """The chance that one attempt at a call meets each fault."""

    rate_limit: Chance = 0
    """A 429, whatever the limits are."""
    server_error: Chance = 0
    """A 500, 502 or 503."""
    reset: Chance = 0
    """The connection is dropped before any reply."""
    stall: Chance = 0
    """Half a reply, then silence until the client gives up."""
    cut: Chance = 0
    """Half a reply, then the end of the stream."""
    stream_error: Chance = 0
    """Half a reply, then an error event inside the 200."""

    @classmethod
    def evenly(cls, chance: float) -> Self:
        """Every kind of fault, with this chance in all."""
        return cls(**dict.fromkeys(cls.model_fields, chance / len(cls.model_fields)))


class Behaviour(Settings):
    seed: int = 0
    mistakes: Chance = 0.3
    """The share of trials with a mistake, for a middling model on a middling task at temperature 0."""
    recovery: Chance = 0.75
    """The chance that the agent repeats a call that met an injected tool fault."""
    do_nothing: bool = False
    """The agent makes no call and gives no answer of substance."""
    replay: Path | None = None
    """Recorded conversations to play instead of solutions: JSON lines, gzipped if the name ends in `.gz`."""
    latency: NonNegativeFloat = 0
    """The median of the seconds before a reply starts."""
    latency_spread: Annotated[float, Field(ge=0, le=5)] = 0
    """The standard deviation of that time's logarithm; 1 gives a heavy tail."""
    token_latency: NonNegativeFloat = 0
    """Seconds between a reply's tokens."""
    limits: Limits = Limits()
    """Enforced by the second: a sixtieth of each limit passes, and further requests get a 429."""
    limit_headers: bool = True
    """Whether replies say what the limits are, and refusals when to try again."""
    faults: ServerFaults = ServerFaults()
