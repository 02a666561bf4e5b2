"""Running a `Suite`: tools, episodes and the simulated user."""
