"""The worker's side of rate limits and the budget."""
