"""Routes tasks to AI agents, with decisions that an outsider can recompute."""
