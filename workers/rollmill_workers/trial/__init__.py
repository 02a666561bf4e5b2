"""One trial: the agent loop, its journal and the row it leaves."""
