"""Disks and buckets: their files, retries, a run's folder, and how a step is committed."""
