"""A single checkpoint: its manifest, and how it is saved and restored."""
