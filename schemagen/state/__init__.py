"""Live states: their kinds, what a schema makes of them, targets, filters and extras."""
