"""Any pytree. The NNX objects in it are one `Graph`."""

import dataclasses
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from flax.training.train_state import TrainState

from schemagen.runtime.arrays.keypaths import key_name
from schemagen.runtime.state import leaves
from schemagen.runtime.state.kinds.base import Keys, Kind, Node, child
from schemagen.runtime.state.kinds.graph import Graph, is_nnx


def is_train_state(state: object) -> bool:
    """Whether this is a TrainState, or any pytree dataclass with the same three fields."""
    fields = getattr(type(state), "__dataclass_fields__", {})
    alike = fields.keys() >= {"step", "params", "opt_state"} and not isinstance(state, nnx.Pytree)
    return isinstance(state, TrainState) or (alike and not jax.tree_util.all_leaves([state]))


def flatten_outer(root: Any) -> tuple[list[tuple[Any, Any]], Any]:
    """Down to the NNX objects. At the root, a mapping need not be a pytree."""
    is_plain_mapping = not is_nnx(root) and jax.tree_util.all_leaves([root])
    return jax.tree.flatten_with_path(dict(root) if is_plain_mapping else root, is_leaf=is_nnx)


class Pytree(Kind):
    def __init__(self, root: Any) -> None:
        self._root = root
        # NNX's transforms treat a module or a mapping as one graph, and change it in place.
        # Any other root is a value: two of its fields may start as one `nnx.State`, and part.
        is_record = dataclasses.is_dataclass(root) and not is_nnx(root)
        is_value = isinstance(root, nnx.State) or is_record
        self.is_graph = isinstance(root, nnx.Pytree | Mapping) and not is_value
        flat, self.treedef = flatten_outer(root)
        self.keys = [tuple(map(key_name, path)) for path, _ in flat]
        self.leaves = [leaf for _, leaf in flat]

        shared = (nnx.Pytree, nnx.Variable) if self.is_graph else nnx.Pytree
        objects = (at for at, leaf in enumerate(self.leaves) if isinstance(leaf, shared))
        self.objects = sorted(objects, key=self.keys.__getitem__)  # A tie is at its first path.
        self._graph = Graph([self.leaves[at] for at in self.objects])
        self._loose = [
            at
            for at, leaf in enumerate(self.leaves)
            if not isinstance(leaf, shared) and (is_nnx(leaf) or not leaves.is_structure(leaf))
        ]
        self.nodes = [
            Node(self.keys[self.objects[keys[0]]] + keys[1:], item, newly_saved)
            for keys, item, newly_saved in self._graph.nodes
        ]
        for keys, leaf in ((self.keys[at], self.leaves[at]) for at in self._loose):
            self.nodes.append(Node(keys, leaf, self.is_graph and _is_newly_saved(root, keys, leaf)))

    def rebuild(self, items: Sequence[Any], in_place: bool) -> Any:
        """Modules change `in_place` wherever they are, and so do the containers of a graph."""
        new, split = list(self.leaves), len(self._graph.nodes)
        placed = [*self._graph.rebuild(items[:split], in_place), *items[split:]]
        for at, item in zip(self.objects + self._loose, placed, strict=True):
            new[at] = item
        state = jax.tree.unflatten(self.treedef, new)
        if not (in_place and self.is_graph):
            return state
        if not isinstance(self._root, MutableMapping) and type(state) is not type(self._root):
            return type(self._root)(state)
        return _pour(self._root, state)


def _is_newly_saved(root: Any, keys: Keys, leaf: object) -> bool:
    """Release 0.1 saved a graph's arrays, and refused the numbers in its plain containers."""
    if isinstance(leaf, int | float | np.generic):
        node = root
        for key in keys[:-1]:
            if not isinstance(node := child(node, key), dict | list | tuple):
                return True
        return False
    return not isinstance(leaf, leaves.ARRAYS)


def _pour(old: Any, new: Any) -> Any:
    """Fills the mutable containers of `old` with what `new` has, so that they stay the same."""
    if old is new or not isinstance(old, MutableMapping | list):
        return new
    for key in range(len(old)) if isinstance(old, list) else list(old):
        if (item := _pour(old[key], new[key])) is not old[key]:
            old[key] = item
    return old
