"""The worker that hosts trials, and its life as a Ray actor."""
