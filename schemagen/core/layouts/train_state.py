"""A Linen TrainState, which is stored as the tree that it is."""

from schemagen.core.layouts.base import Layout

AS_IS = Layout("as-is", lambda leaf, *_: leaf.disk or leaf.path, typed_keys=True, own_tree=True)
