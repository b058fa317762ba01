"""Kills a trainer, resumes it, and compares it with an uninterrupted run."""
