"""Copy-on-write state and the differences between states."""
