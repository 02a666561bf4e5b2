"""Bytes to and from a model endpoint: connections, timeouts, event framing and JSON."""
