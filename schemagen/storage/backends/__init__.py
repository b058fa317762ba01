"""The kinds of storage. Only `files` calls them, and it sorts whatever they raise."""
