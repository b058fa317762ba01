"""MaxText's tree: Linen's, with batch statistics among the rest and fewer `params` levels."""

from schemagen.plan.inventory import Leaf
from schemagen.plan.layouts.base import AUX_KEY, Layout, Roots
from schemagen.plan.layouts.linen import LINEN
from schemagen.plan.paths import Path, is_index
from schemagen.plan.vartypes import Lineage


def _place(leaf: Leaf, roots: Roots, lineage: Lineage) -> Path:
    path = LINEN.place(leaf, roots, lineage)
    if path[0] == "batch_stats":
        return (AUX_KEY, *leaf.path)
    if path[0] == "opt_state":
        return _with_params_level(path)
    return path


def _with_params_level(path: Path) -> Path:
    """Only `mu` and `nu` get the level, and only at the top of the optimizer's chain."""
    depth = 2  # As in opt_state/mu.
    if len(path) > 1 and is_index(path[1]):
        depth = 3  # As in opt_state/0/mu.
    if len(path) > depth and path[depth - 1] in ("mu", "nu"):
        return (*path[:depth], "params", *path[depth:])
    return path


MAXTEXT = Layout("maxtext", _place, one_model=True, typed_keys=True)
