"""Digests of users' code and data."""
