"""Where workers come from: this process, an embedded Ray cluster, or one that is joined."""
