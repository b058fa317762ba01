"""One step: its manifest, and how it is saved and restored."""
