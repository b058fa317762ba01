"""The declarations of a mapping, which a schema holds. `weights` gives them effect."""
