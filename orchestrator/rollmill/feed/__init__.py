"""A stream of graded groups of trials, with exact tokens, for RL trainers."""
