"""The tree that a Linen TrainState restores. The runtime adds the moments' `params` level."""

from schemagen.plan.inventory import Leaf
from schemagen.plan.layouts.base import AUX_KEY, Layout, Roots
from schemagen.plan.paths import Path, starts_with
from schemagen.plan.spec import Role
from schemagen.plan.vartypes import Lineage, is_a


def _place(leaf: Leaf, roots: Roots, lineage: Lineage) -> Path:
    if leaf.role is Role.STEP:
        return ("step",)
    if leaf.role is Role.OPT_STATE:
        return ("opt_state", *leaf.path[len(roots.opt_state) :])
    if starts_with(leaf.path, roots.model):
        if leaf.role is Role.PARAMS:
            return ("params", "params", *leaf.path[len(roots.model) :])
        if is_a(lineage, leaf.type, "nnx.BatchStat"):
            return ("batch_stats", *leaf.path[len(roots.model) :])
    return (AUX_KEY, *leaf.path)


LINEN = Layout("linen", _place, one_model=True, aux_item=True)
