"""Token-in, token-out sampling: a prompt that extends the last sample, and a reply read from its tokens."""
