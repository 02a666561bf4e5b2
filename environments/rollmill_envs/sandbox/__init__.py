"""A shell for each trial, apart from the host."""
