"""Two runs of a sweep: each arm against its earlier self."""
