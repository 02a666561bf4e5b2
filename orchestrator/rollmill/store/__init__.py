"""The run directory: its manifest, journal and shards."""
