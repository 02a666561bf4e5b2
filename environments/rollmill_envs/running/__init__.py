"""Running a `Suite`: tools, episodes, the simulated user and synchronous code."""
