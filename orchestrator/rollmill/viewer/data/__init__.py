"""What pages read: the report, an index of trials, and searches of their transcripts."""
