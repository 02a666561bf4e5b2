"""The HTTP front on a trial, for agents that were written against a provider's API."""
