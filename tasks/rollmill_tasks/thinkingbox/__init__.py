"""ThinkingBox-Bench, run in-process from the user's checkouts of it."""

from rollmill_tasks.thinkingbox.benchmark import suite

__all__ = ["suite"]
