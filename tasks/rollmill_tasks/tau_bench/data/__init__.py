"""Getting upstream's databases, policies, tasks, schemas and prompts onto this machine."""
