"""Adapters for trainers that choose their own prompts and want every row back in order."""
