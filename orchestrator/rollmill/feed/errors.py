"""The ways in which a feed ends by itself."""

from rollmill_envs.errors import InfrastructureError, InputError


class NoSignalError(InputError):
    """Group after group had equal rewards, so there is nothing to learn from."""


class FeedError(InfrastructureError):
    """The feed cannot go on, or a rollout cannot be completed: an outage, a spent budget, a broken grader."""
