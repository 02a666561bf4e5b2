"""What runs on a worker: trials, agent loops, model clients and the quota client."""
