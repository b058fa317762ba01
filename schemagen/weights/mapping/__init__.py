"""Pairs the leaves of a state with published tensors."""
