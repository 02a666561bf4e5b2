"""Getting and loading a benchmark's own code and data."""
