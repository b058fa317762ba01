"""`schemagen health`, which finds in a run's statistics what went wrong, when and where."""
