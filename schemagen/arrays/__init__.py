"""Single arrays: their regions, encodings, checksums and placement."""
