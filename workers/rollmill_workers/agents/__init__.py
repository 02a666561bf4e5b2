"""The built-in agents, and loading a user's."""
