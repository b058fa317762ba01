"""The manager of a run: when it saves, how it resumes, what it deletes, and its tiers."""
