"""What is stored: a run's folder, how a step is committed, and one reader per format."""
