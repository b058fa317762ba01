"""Schemas: their classes, compiler, locks and checks. Nothing here imports JAX."""
