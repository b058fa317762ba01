"""Splits a state into one part per collection, joins the parts, and makes an NNX filter for each.

The filters use the same router as a save, so what is trained cannot drift from what is saved.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax

from schemagen.errors import StateError, listing
from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import Path, format_path, parse_pattern
from schemagen.plan.spec import MODEL, Spec
from schemagen.state.containers import to_path
from schemagen.state.flat import Flat, to_nnx_state
from schemagen.state.leaves import is_nnx_state, is_variable
from schemagen.state.survey import Rules


@jax.tree_util.register_static
@dataclass(frozen=True)
class Structure:
    """A wrapper that hides a function or a string from JAX's transforms."""

    leaf: object


def partition(flat: Flat, rules: Rules) -> dict[str, Any]:
    """Splits a state into one part for each collection.

    The parts of a graph or an `nnx.State` are `nnx.State`s. Those of any other state have its
    tree, with None for the leaves of other collections.
    """
    leaves = rules.route(flat).leaves
    names = [collection.name for collection in rules.spec.collections]
    stray = []
    for leaf in leaves:
        # A leaf with the collection "" is one that a save would drop. It goes into no part.
        if leaf.collection and leaf.collection not in names:
            stray.append(format_path(leaf.path))
    if stray:
        raise StateError(f"The schema has no collection for these:{listing(stray)}", stray)

    parts = {}
    for name in names:
        contents: list[Any] = [None] * len(leaves)
        for number, leaf in enumerate(leaves):
            if leaf.collection == name:
                contents[number] = flat.slots[number].leaf
        if flat.tree.is_graph or is_nnx_state(flat.root):
            parts[name] = _as_nnx_state(flat, contents, rules, name)
        else:
            parts[name] = flat.own_tree(contents, Structure)
    return parts


def _as_nnx_state(flat: Flat, contents: Sequence[Any], rules: Rules, collection: str) -> Any:
    """Returns an `nnx.State` of the nodes that hold any of `contents`.

    A node that lies wholly in the collection is shared with the state, and not copied.
    """
    owned = {}
    for node, item in zip(flat.tree.nodes, flat.nodes_with(contents), strict=True):
        held = len(jax.tree.leaves(node.item))
        selected = len(jax.tree.leaves(item))
        if held == 0:  # A Variable without leaves, such as one that holds None.
            if rules.collection_of(node) == collection:
                owned[node.keys] = node.item
        elif selected == held:
            owned[node.keys] = node.item
        elif selected:
            owned[node.keys] = item
    return to_nnx_state(owned)


def merge(parts: Iterable[Any]) -> Any:
    """Joins the parts that `partition` made, and raises if two of them hold the same leaf."""
    twice: list[str] = []
    merged = _join((), list(parts), twice)
    if twice:
        raise StateError(f"These leaves are in two parts:{listing(twice)}", twice)
    return merged


def _join(path: Path, items: Sequence[Any], twice: list[str]) -> Any:
    """Joins what the parts have at `path`. A leaf that two of them have is added to `twice`.

    `{"a": x, "b": None}` and `{"a": None, "b": y}` give `{"a": x, "b": y}`.
    """
    present = [item for item in items if item is not None]
    if not present:
        return None
    first, *rest = present
    if isinstance(first, Structure):
        return first.leaf
    if all(item is first for item in rest):
        return first
    if is_nnx_state(first) or type(first) is dict:
        return type(first)(_join_mappings(path, present, twice))
    if jax.tree_util.all_leaves([first]):
        twice.append(format_path(path))
        return first

    def join_children(keys: Sequence[Any], *children: Any) -> Any:
        if is_variable(first):  # Its value adds no level to the path.
            return _join(path, children, twice)
        return _join(path + to_path(keys), children, twice)

    return jax.tree.map_with_path(join_children, *present, is_leaf=lambda item: item is not first)


def _join_mappings(path: Path, mappings: Sequence[Any], twice: list[str]) -> dict[Any, Any]:
    values_by_key: dict[Any, list[Any]] = {}
    for mapping in mappings:
        if is_nnx_state(mapping):
            mapping = mapping.raw_mapping
        for key, value in mapping.items():
            values_by_key.setdefault(key, []).append(value)
    return {key: _join((*path, str(key)), values, twice) for key, values in values_by_key.items()}


@dataclass(frozen=True)
class Filter:
    """An NNX filter for one collection's leaves, within a module that lies at one of `roots`."""

    rules: Rules = field(repr=False)
    collection: str
    roots: tuple[Path, ...]

    def at(self, path: str) -> "Filter":
        """Returns the same filter for the module at `path`; `at("")` is for the whole state."""
        return replace(self, roots=(parse_pattern(path),))

    def __call__(self, keys: tuple[Any, ...], node: Any) -> bool:
        router = self.rules.router
        type_name = self.rules.type_name(node)
        for root in self.roots:
            path = root + tuple(map(str, keys))
            claimants = [claim.collection.name for claim in router.claims(path, type_name)]
            if self.collection not in claimants:
                continue
            if len(claimants) > 1:
                # Raises the router's error for a tie. It needs only the leaf's path and type.
                router.refuse_lost([Leaf(path, (), "", type_name)])
            return True
        return False

    def __deepcopy__(self, memo: object) -> "Filter":
        return self  # An optimizer holds its filter, and must stay equal to its copies.


def default_roots(spec: Spec, name: str) -> tuple[Path, ...]:
    """Returns the paths of the modules that a collection's filter applies to by default.

    That is the model if the collection reaches into it, and otherwise its own top-level modules.
    """
    roots = {}
    for collection in spec.collections:
        roots[collection.name] = {prefix[:1] for prefix in collection.prefixes}
    own = roots[name]
    reaches_everywhere = () in own or ("*",) in own
    has_model = any(MODEL in declared for declared in roots.values())
    if MODEL in own or (reaches_everywhere and has_model):
        return (MODEL,)
    return tuple(sorted(own))
