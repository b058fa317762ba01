"""The kinds of storage. Only `StoragePath` calls them, and it handles whatever they raise."""
