"""One reader for each format. `base` says what a reader is."""
