"""What every kind of container offers: its nodes, and itself with other ones."""

from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
from flax import nnx

from schemagen.runtime.arrays.keypaths import key_name

Keys = tuple[Any, ...]  # A path as NNX has it: with integers and tuples among the strings.


class Node(NamedTuple):
    """A Variable, or a leaf outside any. Structure is no node."""

    keys: Keys
    item: Any
    newly_saved: bool = False  # See `Leaf.newly_saved`.


class Kind(Protocol):
    nodes: list[Node]

    def rebuild(self, items: Sequence[Any], in_place: bool) -> Any:
        """The container, with an item in the place of each node."""


def child(node: Any, key: Any) -> Any:
    if isinstance(node, Mapping) or (isinstance(node, list | tuple) and isinstance(key, int)):
        return node[key]
    if isinstance(node, nnx.Pytree):
        return getattr(node, str(key))
    children = jax.tree.leaves_with_path(node, is_leaf=lambda item: item is not node)
    return {key_name(path[0]): item for path, item in children}[key]


def assign(node: Any, keys: Keys, value: Any) -> Any:
    """Sets a leaf that is no Variable. Returns `node`, or its copy if that is immutable."""
    if not keys:
        return value
    old = child(node, keys[0])
    new = assign(old, keys[1:], value)
    if new is old:
        return node
    if isinstance(node, nnx.Pytree):
        setattr(node, str(keys[0]), new)
    elif isinstance(node, MutableMapping | list):
        node[keys[0]] = new
    else:
        return jax.tree.map_with_path(
            lambda path, item: new if key_name(path[0]) == keys[0] else item,
            node,
            is_leaf=lambda item: item is not node,
        )
    return node
