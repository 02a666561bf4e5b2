"""Results in other tools' formats, read and written."""
