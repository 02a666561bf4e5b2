"""AutomationBench (Zapier, MIT), run in-process from the user's copy of it."""

from rollmill_tasks.automationbench.benchmark import suite

__all__ = ["suite"]
