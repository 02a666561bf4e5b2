"""A trial's conversation and state change, laid out for comparison."""
