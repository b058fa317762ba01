"""Access to disks and buckets: paths, retries, a run's folder, and committing a checkpoint."""
