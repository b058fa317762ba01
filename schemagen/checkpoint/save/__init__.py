"""Saving a checkpoint: checking the state, copying it to the host, writing and committing it."""
