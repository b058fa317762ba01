"""The subtrees of a state as Orbax itself stores them, with the number of a slot for each array."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax

from schemagen.plan.paths import Path
from schemagen.state import containers
from schemagen.state.flat import Flat
from schemagen.state.generators import is_generator
from schemagen.state.nnx_types import is_variable

_LEFT_OUT = -1


def numbered(flat: Flat, numbers: Iterable[int | None]) -> Any:
    """The whole state, with None for a slot that has no number."""
    contents: list[Any] = []
    for slot, number in zip(flat.slots, numbers, strict=True):
        has_algorithm = number is not None and is_generator(slot.leaf)
        contents.append({slot.path[-1]: number} if has_algorithm else number)
    return flat.outline(contents, lambda structure: None)


def own_tree(flat: Flat, numbers: Iterable[int | None], *, pure_dicts: bool = False) -> Any:
    """A slot that has no number is left out. With `pure_dicts`, a Variable adds no level."""
    marked = [_LEFT_OUT if number is None else number for number in numbers]
    return _pruned(numbered(flat, marked), pure_dicts)


def at(tree: Any, path: Path) -> Any:
    """None if nothing lies there."""
    for key in path:
        tree = containers.contents(tree).get(key)
    return tree


def _pruned(node: Any, pure_dicts: bool) -> Any:
    if is_variable(node) and pure_dicts:
        node = node.get_raw_value()
    if isinstance(node, int):
        return None if node == _LEFT_OUT else node
    if isinstance(node, Mapping):
        kept = [key for key in node if not _is_left_out(node[key])]
        return {key: _pruned(node[key], pure_dicts) for key in kept}
    return jax.tree.map(lambda child: _pruned(child, pure_dicts), node, is_leaf=_is_not(node))


def _is_left_out(node: Any) -> bool:
    return set(jax.tree.leaves(node)) == {_LEFT_OUT}


def _is_not(parent: Any) -> Any:
    return lambda child: child is not parent and child is not None
