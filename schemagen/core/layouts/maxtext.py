"""MaxText's tree: Linen's, with batch statistics among the rest and fewer `params` levels."""

from schemagen.core.inventory import Leaf
from schemagen.core.layouts.base import AUX_KEY, Layout, Roots
from schemagen.core.layouts.linen import LINEN
from schemagen.core.paths import Path, is_index
from schemagen.core.vartypes import Lineage


def _place(leaf: Leaf, roots: Roots, lineage: Lineage) -> Path:
    path = LINEN.place(leaf, roots, lineage)
    # Only `mu` and `nu`, at the top of the chain, get the level.
    depth = 3 if path[1:] and is_index(path[1]) else 2
    if path[0] == "opt_state" and len(path) > depth and path[depth - 1] in ("mu", "nu"):
        return (*path[:depth], "params", *path[depth:])
    return (AUX_KEY, *leaf.path) if path[0] == "batch_stats" else path


MAXTEXT = Layout("maxtext", _place, one_model=True, typed_keys=True)
