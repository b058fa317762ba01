"""Guesses a mapping from names and shapes, for a person to correct. It is never applied."""

from schemagen.core.mappings.draft.families import Member, generalize
from schemagen.core.mappings.draft.lines import Source, draft

__all__ = ["Member", "Source", "draft", "generalize"]
