"""The coordinator's side of rate limits and the budget."""
