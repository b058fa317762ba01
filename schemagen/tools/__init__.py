"""The operations behind the commands, and public functions such as `load`, `copy` and `prune`."""
