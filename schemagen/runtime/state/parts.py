"""Splits a state by collection, and joins the parts again."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax
from flax import nnx

from schemagen.core.errors import StateError, listing
from schemagen.core.paths import spell
from schemagen.runtime.arrays.keypaths import to_path
from schemagen.runtime.state.flat import Flat
from schemagen.runtime.state.survey import Rules


@jax.tree_util.register_static
@dataclass(frozen=True)
class Structure:
    """Holds a function or a string in every part, out of the sight of JAX's transforms."""

    leaf: object


def partition(flat: Flat, rules: Rules) -> dict[str, Any]:
    """An `nnx.State` for each collection of a graph; of any other state, its tree with gaps."""
    leaves, names = rules.route(flat).leaves, [c.name for c in rules.spec.collections]
    if stray := [spell(x.path) for x in leaves if x.collection and x.collection not in names]:
        raise StateError(f"The schema has no collection for these:{listing(stray)}", stray)

    def part(name: str) -> Any:
        pairs = zip(flat.slots, leaves, strict=True)
        contents = [slot.leaf if leaf.collection == name else None for slot, leaf in pairs]
        if not (flat.kind.is_graph or isinstance(flat.root, nnx.State)):
            return flat.outline(contents, Structure)
        owned = {
            node.keys: node.item if _count(item) == _count(node.item) else item
            for node, item in zip(flat.kind.nodes, flat.nodes_with(contents), strict=True)
            if _count(item) or (not _count(node.item) and rules.collection_of(node) == name)
        }
        return nnx.from_flat_state(owned)

    return {name: part(name) for name in names}


def _count(item: object) -> int:
    return len(jax.tree.leaves(item))


def merge(parts: Iterable[Any]) -> Any:
    twice: list[str] = []

    def join(path: tuple[str, ...], items: list[Any]) -> Any:
        first, *rest = [item for item in items if item is not None] or [None]
        if isinstance(first, Structure):
            return first.leaf
        if all(item is first for item in rest):
            return first
        if isinstance(first, nnx.State) or type(first) is dict:
            mappings = [x.raw_mapping if isinstance(x, nnx.State) else x for x in (first, *rest)]
            keys = dict.fromkeys(key for mapping in mappings for key in mapping)
            joined = {key: join((*path, str(key)), [x.get(key) for x in mappings]) for key in keys}
            return type(first)(joined)
        if jax.tree_util.all_leaves([first]):
            twice.append(spell(path))
            return first
        name = (lambda keys: ()) if isinstance(first, nnx.Variable) else to_path
        return jax.tree.map_with_path(
            lambda keys, *children: join(path + name(keys), list(children)),
            first,
            *rest,
            is_leaf=lambda item: item is not first,
        )

    merged = join((), list(parts))
    if twice:
        raise StateError(f"These leaves are in two parts:{listing(twice)}", twice)
    return merged
