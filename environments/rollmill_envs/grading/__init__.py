"""Grading a `Task`."""
