"""The three APIs that the gateway speaks: reading their requests, and writing their replies."""
