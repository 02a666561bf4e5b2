"""What runs behind a `Feed`, on a thread of its own."""
