"""What a trial needs in order to train its agent: the policy's version, and the exact tokens of its turns."""
