"""The layout that `Options(items=...)` declares: each Orbax item holds one subtree of the state."""

from schemagen.plan.inventory import Leaf
from schemagen.plan.layouts.base import AUX_KEY, Layout
from schemagen.plan.paths import Path


def _place(leaf: Leaf, *_: object) -> Path:
    """Of a leaf that no item holds. The state's own containers say where the others lie."""
    return (AUX_KEY, *leaf.path)


# No item is the main one, so each leaf's place begins with the name of its item.
ITEMS = Layout("items", _place, item="", typed_keys=True)
