"""The one reader of stored runs: SQL views of their rows."""
