"""A simulated model: a loopback HTTP server that speaks streamed OpenAI chat and plays each task's solution."""

from rollmill.simulator.behaviour import Behaviour, ServerFaults
from rollmill.simulator.process import serve

__all__ = ["Behaviour", "ServerFaults", "serve"]
