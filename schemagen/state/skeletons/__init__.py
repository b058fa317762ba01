"""Builds skeletons: on-disk trees with the number of a slot in place of each array.

A layout that keeps another trainer's containers has a module of its own here.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from schemagen.errors import SchemaError
from schemagen.plan import layouts
from schemagen.plan.inventory import Leaf
from schemagen.plan.layouts import find_roots
from schemagen.plan.paths import Path
from schemagen.plan.routing import Router
from schemagen.state.containers import to_path
from schemagen.state.flat import Flat
from schemagen.state.skeletons import items, linen, maxtext
from schemagen.state.skeletons.base import SkeletonInputs, numbered_tree


def arrange(
    layout: layouts.Layout,
    router: Router,
    flat: Flat,
    leaves: Sequence[Leaf],
    type_name: Callable[[object], str],
) -> tuple[tuple[Leaf, ...], Any]:
    """Returns the leaves with their paths on disk, and the skeleton of the on-disk tree.

    In layout "native", slot 0 at `model/w` in the collection `params` gives the skeleton
    `{"params": {"model": {"w": 0}}}`. In layout "linen", the skeleton is None for a bare
    `nnx.State` with an optimizer, which that layout can read but not write.
    """
    obstacle = layout.obstacle(router.spec)
    if obstacle:
        raise SchemaError(f"Schema {router.spec.name!r}: {obstacle}.")
    roots = find_roots(router.spec, leaves)
    places: list[Path | None] = [None] * len(leaves)
    for number, leaf in enumerate(leaves):
        if leaf.is_written:
            places[number] = layout.place(leaf, roots, router.ancestry)
    skeleton = _BUILDERS[layout](SkeletonInputs(router, flat, leaves, places, type_name))
    placed = tuple(leaf._replace(disk=place) for leaf, place in zip(leaves, places, strict=True))
    return placed, skeleton


def own_paths(flat: Flat) -> list[Path]:
    """Returns the path of each slot in the state's own tree, where a Variable adds a level."""
    paths = [slot.path for slot in flat.slots]
    if any(slot.variable is not None for slot in flat.slots):
        for keys, number in jax.tree.leaves_with_path(numbered_tree(flat, range(len(paths)))):
            paths[number] = to_path(keys)
    return paths


def _train_state(inputs: SkeletonInputs) -> Any:
    return numbered_tree(inputs.flat, inputs.written_numbers())


def _native(inputs: SkeletonInputs) -> Any:
    tree = inputs.nested_dicts()
    collections = inputs.router.spec.collections
    names = [collection.name for collection in collections if collection.role.saved]
    return {name: tree.get(name, {}) for name in names}


_BUILDERS = {
    layouts.NATIVE: _native,
    layouts.ITEMS: items.skeleton,
    layouts.MAXTEXT: maxtext.skeleton,
    layouts.LINEN: linen.skeleton,
    layouts.TRAIN_STATE: _train_state,
    layouts.AS_IS: _train_state,
}
