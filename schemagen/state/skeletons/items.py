"""The skeleton of a schema that declares `items`, each of which is a subtree of the state."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax

from schemagen.errors import StateError
from schemagen.plan.paths import (
    Path,
    any_covers,
    parse_patterns,
)
from schemagen.state.containers import contents_of, to_path
from schemagen.state.flat import Flat
from schemagen.state.leaves import is_variable
from schemagen.state.skeletons.base import SkeletonInputs, insert, numbered_tree
from schemagen.state.statics import replace_at

_LEFT_OUT = -1  # Marks a slot to remove. None cannot, since a state may hold None itself.


def skeleton(inputs: SkeletonInputs) -> Any:
    """Builds one tree for each declared Orbax item, and updates the places of their leaves."""
    spec, numbers = inputs.router.spec, inputs.written_numbers()
    beside = parse_patterns(spec.beside)
    # `beside` names the leaves that are left out of the declared items. The last loop adds them.
    for number, leaf in enumerate(inputs.leaves):
        if any_covers(beside, leaf.path):
            numbers[number] = None
    own = own_tree(inputs.flat, numbers, pure_dicts=spec.pure_dicts)
    items: dict[str, Any] = {}
    # A leaf lies in the item with the narrowest path, so those take their subtrees out first.
    for key, root in sorted(spec.item_roots.items(), key=lambda pair: -len(pair[1])):
        subtree = _subtree_at(own, root)
        insert(items, key, subtree)
        if root and subtree is not None:
            own = replace_at(own, root, _empty_value(_subtree_at(own, root[:-1]), root[-1]))
    for name, tree in items.items():
        if isinstance(tree, int):
            raise StateError(f"The item {name} would be one array, and Orbax needs a tree there.")
    # Drop the empty items, since the state may be partial, as a model without its optimizer is.
    items = {name: tree for name, tree in items.items() if jax.tree.leaves(tree)}
    placed = {number: to_path(keys) for keys, number in jax.tree.leaves_with_path(items)}
    for number, place in enumerate(inputs.places):
        if number in placed:
            inputs.places[number] = placed[number]
        elif place is not None:
            insert(items, place, number)
    return items


def own_tree(flat: Flat, numbers: Iterable[int | None], *, pure_dicts: bool = False) -> Any:
    """Returns the state's tree as Orbax would store it, with a slot's number for each array.

    A slot whose number is None is left out. With `pure_dicts`, a Variable adds no level.
    """
    marked = [_LEFT_OUT if number is None else number for number in numbers]
    return _pruned(numbered_tree(flat, marked), pure_dicts)


def _empty_value(container: Any, name: str) -> Any:
    """Returns what a trainer leaves in place of a subtree that it saves in another item.

    That is None, but `{}` for a dataclass's field that cannot be None since it has no such default.
    """
    if not dataclasses.is_dataclass(container):
        return None
    defaults = {field.name: field.default for field in dataclasses.fields(container)}
    return None if defaults.get(name) is None else {}


def _subtree_at(tree: Any, path: Path) -> Any:
    """Returns the subtree at `path`, or None if nothing lies there."""
    for key in path:
        tree = contents_of(tree).get(key)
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
