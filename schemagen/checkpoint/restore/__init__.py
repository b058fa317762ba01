"""A restore: target, plan, read, place."""
