"""Copies and averages checkpoints into another run, without a schema or a model."""
