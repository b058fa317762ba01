"""A container's nodes, and how to find and set its children."""

from collections.abc import Mapping, MutableMapping
from typing import Any, NamedTuple

import jax

from schemagen.arrays.keypaths import key_name
from schemagen.state.nnx_types import is_module

Keys = tuple[Any, ...]  # A path as NNX has it: with integers and tuples among the strings.


class Node(NamedTuple):
    """A Variable, or a leaf outside any. Structure is no node."""

    keys: Keys
    item: Any


def children(node: Any) -> dict[Any, Any]:
    """The direct children of a pytree, by key."""
    found = jax.tree.leaves_with_path(node, is_leaf=lambda item: item is not node)
    return {key_name(path[0]): item for path, item in found if path}


def child(node: Any, key: Any) -> Any:
    if isinstance(node, Mapping):
        return node[key]
    if isinstance(node, list | tuple) and isinstance(key, int):
        return node[key]
    if is_module(node):
        return getattr(node, str(key))
    return children(node)[key]


def assign(node: Any, keys: Keys, value: Any) -> Any:
    """Sets a leaf that is no Variable. Returns `node`, or its copy if that is immutable."""
    if not keys:
        return value
    key = keys[0]
    old = child(node, key)
    new = assign(old, keys[1:], value)
    if new is old:
        return node
    if is_module(node):
        setattr(node, str(key), new)
        return node
    if isinstance(node, MutableMapping | list):
        node[key] = new
        return node
    return _copy_with(node, key, new)


def _copy_with(node: Any, key: Any, new: Any) -> Any:
    def choose(path: Keys, old: Any) -> Any:
        if key_name(path[0]) == key:
            return new
        return old

    return jax.tree.map_with_path(choose, node, is_leaf=lambda item: item is not node)
