"""Splits a state into nodes, and rebuilds it with other items in their place.

In `{"model": model, "step": 0}`, the dict is the `OuterTree` and `model` belongs to its `Graph`.
The nodes are the Variables of `model`, and then `step`.
"""

import dataclasses
import types
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import jax

from schemagen.plan.paths import is_index
from schemagen.state import containers, leaves
from schemagen.state.containers import Keys, is_pytree_leaf, to_keys
from schemagen.state.generators import is_generator
from schemagen.state.leaves import is_module, is_nnx, is_nnx_state, is_structure, is_variable

# Attributes of these types hide no state: Flax treats each as a leaf or as a static field.
_PLAIN = frozenset(
    {*leaves.NUMBERS, str, type, types.NoneType, types.FunctionType, types.MethodType}
)


class Node(NamedTuple):
    """A Variable, or a leaf outside any Variable, with its path."""

    keys: Keys
    item: Any


def _is_node(item: object) -> bool:
    """Returns whether a leaf is state. Structure, such as a function or a string, is not."""
    return is_variable(item) or not is_structure(item)


class OuterTree:
    """A state as a pytree in which each NNX object counts as one leaf.

    Attributes:
        is_graph: whether NNX's transforms treat the root as one graph, and change it in place.
        leaves: the leaves of the outer tree.
        keys: the path of each of them.
        graph_positions: the positions in `leaves` of those that belong to the `Graph`.
        nodes: the nodes of the `Graph`, and then the other leaves that are state.
    """

    def __init__(self, root: Any) -> None:
        self._root = root
        self.is_graph = _is_graph(root)
        flat, self.treedef = flatten_outer(root)
        self.keys = [to_keys(key_path) for key_path, _ in flat]
        self.leaves = [leaf for _, leaf in flat]

        self.graph_positions: list[int] = []
        self._node_positions: list[int] = []  # Of the leaves that are nodes themselves.
        for position, leaf in enumerate(self.leaves):
            if is_module(leaf) or (self.is_graph and is_variable(leaf)):
                self.graph_positions.append(position)
            elif _is_node(leaf):
                self._node_positions.append(position)
        # Sorted, so that a shared Variable takes its first path.
        self.graph_positions.sort(key=lambda position: self.keys[position])
        self._graph = Graph([self.leaves[position] for position in self.graph_positions])

        self.nodes = []
        for keys, item in self._graph.nodes:
            position = self.graph_positions[keys[0]]
            self.nodes.append(Node(self.keys[position] + keys[1:], item))
        for position in self._node_positions:
            self.nodes.append(Node(self.keys[position], self.leaves[position]))

    def rebuild(self, items: Sequence[Any], in_place: bool) -> Any:
        """Returns the state with one of `items` at each node.

        With `in_place`, modules are updated wherever they lie, and so are a graph's containers.
        """
        graph_size = len(self._graph.nodes)
        graph_items, other_items = items[:graph_size], items[graph_size:]
        if in_place:
            objects = self._graph.update(graph_items)
        else:
            objects = self._graph.copy_with(graph_items)

        new_leaves = list(self.leaves)
        for position, item in zip(self.graph_positions, objects, strict=True):
            new_leaves[position] = item
        for position, item in zip(self._node_positions, other_items, strict=True):
            new_leaves[position] = item
        state = jax.tree.unflatten(self.treedef, new_leaves)
        if not (in_place and self.is_graph):
            return state
        if isinstance(self._root, MutableMapping) or type(state) is type(self._root):
            return _update_containers(self._root, state)
        return type(self._root)(state)  # A read-only mapping, which was flattened as a dict.


def flatten_outer(root: Any) -> tuple[list[tuple[Any, Any]], Any]:
    """Flattens a state with paths, and treats each NNX object as a leaf."""
    if not is_nnx(root) and is_pytree_leaf(root):  # A mapping that is no registered pytree.
        root = dict(root)
    return jax.tree.flatten_with_path(root, is_leaf=is_nnx)


def _is_graph(root: object) -> bool:
    """Returns whether a root is one graph that changes in place, as a module or a mapping is.

    Any other root is a value, whose fields must not be tied: a model and its EMA may start as one
    `nnx.State`, and then differ.
    """
    if is_module(root):
        return True
    if is_nnx_state(root) or dataclasses.is_dataclass(root):
        return False
    return isinstance(root, Mapping)


def _update_containers(old: Any, new: Any) -> Any:
    """Fills the mutable containers of `old` from `new`, so that they keep their identity."""
    if old is new or not isinstance(old, MutableMapping | list):
        return new
    keys = range(len(old)) if isinstance(old, list) else list(old)
    for key in keys:
        item = _update_containers(old[key], new[key])
        if item is not old[key]:
            old[key] = item
    return old


class Graph:
    """The NNX objects of a state, split together so that shared Variables stay shared.

    The first key of each of its `nodes` is the index of the object that holds the node.
    """

    def __init__(self, objects: list[Any]) -> None:
        self._objects = objects
        self.nodes: list[Node] = []
        if not objects:
            return
        from flax import nnx

        self._graphdef, state = nnx.split(objects, graph=True)
        self._flat_state = dict(nnx.to_flat_state(state))
        for keys, item in self._flat_state.items():
            if _is_node(item):
                self.nodes.append(Node(keys, item))
        hidden = _HiddenNodeFinder(self._flat_state)
        for index, item in enumerate(objects):
            self.nodes += hidden.find(item, (index,))

    def update(self, items: Sequence[Any]) -> list[Any]:
        """Puts one of `items` at each node, in place, and returns the objects."""
        for node, item in zip(self.nodes, items, strict=True):
            _set_node(self._objects, node, item)
        return self._objects

    def copy_with(self, items: Sequence[Any]) -> list[Any]:
        """Returns copies of the objects, with one of `items` at each node."""
        if not self._objects:
            return []
        from flax import nnx

        flat_state = dict(self._flat_state)
        hidden = []
        for node, item in zip(self.nodes, items, strict=True):
            if node.keys in flat_state:
                flat_state[node.keys] = item
            else:
                hidden.append((node, item))
        copies: list[Any] = nnx.merge(self._graphdef, nnx.from_flat_state(flat_state), copy=False)
        for node, item in hidden:
            _set_node(copies, node, item)
        return copies


def _set_node(objects: list[Any], node: Node, item: Any) -> None:
    if is_variable(node.item):
        if is_variable(item):  # Unless JAX treats the Variable as a leaf (hijax), it is wrapped.
            item = item.get_raw_value()
        node.item.set_raw_value(item)
    elif item is not node.item:
        containers.assign(objects, node.keys, item)


class _HiddenNodeFinder:
    """A search for the nodes that `nnx.split` leaves in the GraphDef, though they hold state.

    An example is `self.rng = np.random.default_rng(0)` in a module.
    """

    def __init__(self, flat_state: Mapping[Keys, Any]) -> None:
        self._flat_state = flat_state
        self._seen = {id(item) for item in flat_state.values() if is_variable(item)}

    def find(self, item: Any, keys: Keys, is_data: bool = False) -> Iterator[Node]:
        """Yields the hidden nodes in `item`. With `is_data`, it lies in a non-static attribute."""
        if id(item) in self._seen or keys in self._flat_state:
            return
        if is_module(item):
            self._seen.add(id(item))
            yield from self._find_in_module(item, keys)
        elif is_generator(item) or (is_data and not is_structure(item)):
            yield Node(keys, item)
        elif leaves.holds_state(item):
            yield Node(keys, leaves.Opaque(item))

    def _find_in_module(self, module: Any, module_keys: Keys) -> Iterator[Node]:
        for name, value in sorted(containers.contents_of(module).items()):
            if type(value) in _PLAIN or id(value) in self._seen:
                continue
            keys = (*module_keys, _attribute_key(module, name))
            if is_nnx(value):
                yield from self.find(value, keys)
                continue
            if is_structure(value) and is_pytree_leaf(value):
                continue
            is_data = name in containers.data_attributes(module)
            for key_path, item in jax.tree.leaves_with_path(value, is_leaf=is_nnx):
                yield from self.find(item, keys + to_keys(key_path), is_data)


def _attribute_key(module: Any, name: str) -> int | str:
    """Returns an attribute's key as NNX has it: an integer for an item of an NNX list."""
    if is_index(name) and not isinstance(module, Mapping):
        return int(name)
    return name
