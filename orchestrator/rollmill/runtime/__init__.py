"""Running a plan: the schedule, the coordinator, and the workers and cluster beneath it."""
