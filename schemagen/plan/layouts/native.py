"""Our own tree: one subtree for each collection."""

from schemagen.plan.inventory import Leaf
from schemagen.plan.layouts.base import Layout, Roots
from schemagen.plan.paths import Path
from schemagen.plan.spec import Role
from schemagen.plan.vartypes import Lineage


def _place(leaf: Leaf, roots: Roots, lineage: Lineage) -> Path:
    if leaf.role is Role.STEP:
        return (leaf.collection,)
    return (leaf.collection, *leaf.path)


NATIVE = Layout("native", _place, item="state")
