"""A run's history as immutable values: its lineage, config, Frozen values and retention."""
