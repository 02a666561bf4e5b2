"""Running a plan: the schedule, the coordinator, and the checks of a stored run."""
