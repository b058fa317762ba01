"""A run: the manager, its schedule, its record, deletions and the emergency tier."""
