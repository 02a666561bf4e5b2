"""State that lives in files: SQLite databases and folders."""
