"""A Linen TrainState, which is stored as the tree that it is."""

from schemagen.plan.inventory import Leaf
from schemagen.plan.layouts.base import Layout
from schemagen.plan.paths import Path
from schemagen.plan.spec import Role

_FIELDS = {"params": Role.PARAMS, "opt_state": Role.OPT_STATE}


def default_role(path: Path) -> Role:
    """Of a leaf that no selector claims: a TrainState is saved whole, unless its schema says no."""
    return _FIELDS.get(path[0], Role.AUX)


def _place(leaf: Leaf, *_: object) -> Path:
    return leaf.disk or leaf.path


# Under a schema that was written for it.
TRAIN_STATE = Layout("train-state", _place, typed_keys=True, own_tree=True)
# Under any other, such as an NNX one. Its leaves then have the paths that NNX would give them.
AS_IS = Layout("as-is", _place, typed_keys=True, own_tree=True, passes_through=True)
