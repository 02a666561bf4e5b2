"""`rollmill serve`: the feed over HTTP, and suites as OpenEnv environments."""
