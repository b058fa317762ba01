"""Layouts: where each saved leaf goes in the on-disk tree. Each has a file of its own."""

from schemagen.plan.layouts.base import Layout
from schemagen.plan.layouts.items import ITEMS
from schemagen.plan.layouts.linen import LINEN
from schemagen.plan.layouts.maxtext import MAXTEXT
from schemagen.plan.layouts.native import NATIVE
from schemagen.plan.layouts.train_state import AS_IS, TRAIN_STATE

__all__ = ["AS_IS", "ITEMS", "LINEN", "MAXTEXT", "NATIVE", "TRAIN_STATE", "Layout", "named"]

_BY_NAME = {layout.name: layout for layout in (NATIVE, TRAIN_STATE, AS_IS, ITEMS, LINEN, MAXTEXT)}


def named(name: str) -> Layout:
    """A document may name any layout. It gives each leaf's place, so reading needs no more."""
    return _BY_NAME.get(name, NATIVE)
