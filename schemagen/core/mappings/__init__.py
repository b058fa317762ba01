"""Mappings between published tensors and leaves: declared once, and resolved without any array."""
