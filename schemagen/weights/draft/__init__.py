"""Drafts a mapping from names and shapes, for a person to correct. A draft is never applied."""

from schemagen.weights.draft.families import Member, generalize
from schemagen.weights.draft.lines import TensorSource, draft

__all__ = ["Member", "TensorSource", "draft", "generalize"]
