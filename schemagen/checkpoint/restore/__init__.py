"""Restoring a checkpoint: planning the loads, reading the arrays and placing them on devices."""
