"""Our own tree: one subtree for each collection."""

from schemagen.core.inventory import Leaf
from schemagen.core.layouts.base import Layout, Roots
from schemagen.core.paths import Path
from schemagen.core.spec import Role
from schemagen.core.vartypes import Lineage


def _place(leaf: Leaf, roots: Roots, lineage: Lineage) -> Path:
    if leaf.role is Role.STEP:
        return (leaf.collection,)
    return (leaf.collection, *leaf.path)


NATIVE = Layout("native", _place, item="state")
