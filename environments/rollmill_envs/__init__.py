"""Suites, environments, snapshots and graders."""
