"""Other writers' checkpoints, and their layouts."""
