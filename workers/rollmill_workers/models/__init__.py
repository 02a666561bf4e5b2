"""Model clients: the streaming APIs, and the retries and quota around each call."""
