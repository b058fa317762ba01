"""A save: survey, snapshot, write, commit."""
