"""Guesses a mapping from names and shapes, for a person to correct. It is never applied."""

from schemagen.weights.draft.families import Member, generalize
from schemagen.weights.draft.lines import TensorSource, draft

__all__ = ["Member", "TensorSource", "draft", "generalize"]
