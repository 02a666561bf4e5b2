"""The ways in which a feed ends by itself."""

from rollmill_envs.errors import InfrastructureError, InputError
from rollmill_envs.secret_filter import hide_in_error


class NoSignalError(InputError):
    """Group after group had equal rewards, so there is nothing to learn from."""


class FeedError(InfrastructureError):
    """The feed cannot go on, or a rollout cannot be completed: an outage, a spent budget, a broken grader."""


def failure_of(culprit: str, error: BaseException) -> FeedError:
    """For a function of the trainer's that the feed called. It keeps the traceback."""
    cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
    failure = FeedError(f"{culprit} failed: {hide_in_error(cause)}")
    failure.__cause__ = error
    return failure
