"""One trial: what its agent is handed, the episode, its record, replays of that, and the row it leaves."""
