"""Any pytree. The NNX objects in it are one `Graph`."""

import dataclasses
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import jax

from schemagen.arrays.keypaths import key_name
from schemagen.state import leaves
from schemagen.state.kinds.base import Node
from schemagen.state.kinds.graph import Graph
from schemagen.state.nnx_types import is_module, is_nnx, is_nnx_state, is_variable


def is_train_state(state: object) -> bool:
    """Whether this is a pytree dataclass with the three fields of Flax's TrainState."""
    fields = getattr(type(state), "__dataclass_fields__", {})
    if not fields.keys() >= {"step", "params", "opt_state"}:
        return False
    return not is_module(state) and not jax.tree_util.all_leaves([state])


def flatten_outer(root: Any) -> tuple[list[tuple[Any, Any]], Any]:
    """Down to the NNX objects. At the root, a mapping need not be a pytree."""
    if not is_nnx(root) and jax.tree_util.all_leaves([root]):
        root = dict(root)
    return jax.tree.flatten_with_path(root, is_leaf=is_nnx)


class Pytree:
    """A state's outer tree, in which each NNX object counts as one leaf.

    Attributes:
        is_graph: whether NNX's transforms treat the root as one graph, and change it in place.
        leaves: the leaves of the outer tree.
        keys: the path of each of them.
        objects: the positions in `leaves` of those that belong to the `Graph`.
        nodes: the nodes of the `Graph`, and then the other leaves that are state.
    """

    def __init__(self, root: Any) -> None:
        self._root = root
        self.is_graph = _is_graph(root)
        flat, self.treedef = flatten_outer(root)
        self.keys = [tuple(map(key_name, path)) for path, _ in flat]
        self.leaves = [leaf for _, leaf in flat]

        self.objects: list[int] = []
        self._loose: list[int] = []
        for position, leaf in enumerate(self.leaves):
            if is_module(leaf) or (self.is_graph and is_variable(leaf)):
                self.objects.append(position)
            elif is_variable(leaf) or not leaves.is_structure(leaf):
                self._loose.append(position)
        self.objects.sort(key=self.keys.__getitem__)  # A tie is at its first path.
        self._graph = Graph([self.leaves[position] for position in self.objects])

        self.nodes = []
        for node in self._graph.nodes:
            object_keys = self.keys[self.objects[node.keys[0]]]
            self.nodes.append(Node(object_keys + node.keys[1:], node.item))
        for position in self._loose:
            self.nodes.append(Node(self.keys[position], self.leaves[position]))

    def rebuild(self, items: Sequence[Any], in_place: bool) -> Any:
        """Modules change `in_place` wherever they are, and so do the containers of a graph."""
        graph_size = len(self._graph.nodes)
        objects = self._graph.rebuild(items[:graph_size], in_place)
        new_leaves = list(self.leaves)
        for position, item in zip(self.objects, objects, strict=True):
            new_leaves[position] = item
        for position, item in zip(self._loose, items[graph_size:], strict=True):
            new_leaves[position] = item
        state = jax.tree.unflatten(self.treedef, new_leaves)
        if not (in_place and self.is_graph):
            return state
        if not isinstance(self._root, MutableMapping) and type(state) is not type(self._root):
            return type(self._root)(state)  # A read-only mapping, which was flattened as a dict.
        return _update_in_place(self._root, state)


def _is_graph(root: object) -> bool:
    """A module or a mapping is a graph.

    Any other root is a value: two of its fields may start as one `nnx.State`, and then differ.
    """
    if is_module(root):
        return True
    if is_nnx_state(root) or dataclasses.is_dataclass(root):
        return False
    return isinstance(root, Mapping)


def _update_in_place(old: Any, new: Any) -> Any:
    """Fills the mutable containers of `old` with what `new` has, so that they stay the same."""
    if old is new or not isinstance(old, MutableMapping | list):
        return new
    keys = range(len(old)) if isinstance(old, list) else list(old)
    for key in keys:
        item = _update_in_place(old[key], new[key])
        if item is not old[key]:
            old[key] = item
    return old
