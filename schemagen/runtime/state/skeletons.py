"""Builds the containers of the on-disk tree, with the number of a slot in place of each array."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx

from schemagen.core import layouts
from schemagen.core.errors import SchemaError, StateError, listing
from schemagen.core.inventory import Leaf
from schemagen.core.layouts.base import find_roots
from schemagen.core.paths import Path, is_index, spell, starts_with
from schemagen.core.routing import Router
from schemagen.core.spec import Role
from schemagen.runtime.arrays.keypaths import to_path
from schemagen.runtime.state.flat import Flat
from schemagen.runtime.state.generators import is_generator
from schemagen.runtime.state.kinds.base import child


class _Draft(NamedTuple):
    router: Router
    flat: Flat
    leaves: Sequence[Leaf]
    type_name: Callable[[object], str]


def arrange(
    layout: layouts.Layout,
    router: Router,
    flat: Flat,
    leaves: Sequence[Leaf],
    type_name: Callable[[object], str],
) -> tuple[tuple[Leaf, ...], Any]:
    """The leaves with their disk paths, and the skeleton.

    Layout "linen" has no skeleton for a bare `nnx.State`, which it can read but not write.
    """
    if obstacle := layout.obstacle(router.spec):
        raise SchemaError(f"Schema {router.spec.name!r}: {obstacle}.")
    roots = find_roots(router.spec, leaves)
    places = [layout.place(x, roots, router.lineage) if x.is_written else None for x in leaves]
    tree = _BUILDERS[layout](_Draft(router, flat, leaves, type_name), places)
    return tuple(x._replace(disk=disk) for x, disk in zip(leaves, places, strict=True)), tree


def own_paths(flat: Flat) -> list[Path]:
    """Where each slot lies in the state's own tree, in which a Variable adds a level."""
    paths = [slot.path for slot in flat.slots]
    if any(slot.variable is not None for slot in flat.slots):
        for keys, number in jax.tree.leaves_with_path(_own_tree(flat, range(len(paths)))):
            paths[number] = to_path(keys)
    return paths


def _own_tree(flat: Flat, numbers: Iterable[int | None]) -> Any:
    contents = [
        {slot.path[-1]: number} if is_generator(slot.leaf) and number is not None else number
        for slot, number in zip(flat.slots, numbers, strict=True)
    ]
    return flat.outline(contents, lambda structure: None)


def _train_state(draft: _Draft, places: list[Path | None]) -> Any:
    return _own_tree(draft.flat, (n if place else None for n, place in enumerate(places)))


def _native(draft: _Draft, places: list[Path | None]) -> Any:
    tree = _nest(zip(places, itertools.count()))
    return {c.name: tree.get(c.name, {}) for c in draft.router.spec.collections if c.role.saved}


class _Verbatim(NamedTuple):
    pytree: Any


def _maxtext(draft: _Draft, places: list[Path | None]) -> Any:
    """MaxText keeps NNX's integer keys, and makes a list of the top of the optimizer's chain."""
    router, flat = draft.router, draft.flat
    tree, roots = _nest(zip(places, itertools.count())), find_roots(router.spec, draft.leaves)
    # It also keeps a Variable's own pytree, such as the empty moment of a masked parameter.
    numbers = [number if place else None for number, place in enumerate(places)]
    nested = {id(slot.node) for slot in flat.slots if is_generator(slot.leaf)}
    for node, item in zip(flat.kind.nodes, flat.nodes_with(numbers), strict=True):
        if not isinstance(item, nnx.Variable) or id(node) in nested:
            continue
        path = tuple(map(str, node.keys))
        claims = router.claims(path, draft.type_name(item))
        is_tree = not jax.tree_util.all_leaves([node.item.get_raw_value()])
        if is_tree and len(claims) == 1 and (role := claims[0].collection.role).saved:
            place = layouts.MAXTEXT.place(Leaf(path, (), "", role=role), roots, router.lineage)
            inner = jax.tree.leaves(item)
            if all(starts_with(places[number] or (), place) for number in inner):
                _nest([(place, _Verbatim(item.get_raw_value()))], tree)

    def numbered(node: Any) -> Any:
        if not isinstance(node, dict):
            return node.pytree if isinstance(node, _Verbatim) else node
        integers = all(is_index(key) and str(int(key)) == key for key in node)
        return {int(key) if integers else key: numbered(value) for key, value in node.items()}

    tree = {key: numbered(value) for key, value in tree.items()}
    chain = tree.get("opt_state")
    if isinstance(chain, dict) and all(isinstance(key, int) for key in chain):
        tree["opt_state"] = [chain.get(index) for index in range(max(chain) + 1)]
    return tree


def _linen(draft: _Draft, places: list[Path | None]) -> Any:
    """Adds the moments' `params` level to `places`."""
    has_optimizer = any(x.role in (Role.OPT_STATE, Role.STEP) for x in draft.leaves)
    if isinstance(draft.flat.root, nnx.State) and has_optimizer:
        return None
    tree = _nest(zip(places, itertools.count()))
    if (optimizer := _linen_opt_state(draft)) is not None:
        tree["opt_state"] = optimizer
    for key_path, number in jax.tree.leaves_with_path(tree):
        places[number] = to_path(key_path)
    return tree


def _linen_opt_state(draft: _Draft) -> Any:
    """Optax's own structure, empty states included, with each parameter tree under "params"."""
    flat, leaves = draft.flat, draft.leaves
    root = find_roots(draft.router.spec, leaves).opt_state
    numbers = {x.path: i for i, x in enumerate(leaves) if x.role is Role.OPT_STATE}
    keys = next((flat.slots[i].node.keys[: len(root)] for i in numbers.values()), root)
    try:
        live = functools.reduce(child, keys, flat.root)
    except (AttributeError, KeyError):
        return None  # A model alone.

    def is_nnx(node: Any) -> bool:
        return isinstance(node, nnx.State | nnx.Variable)

    def convert(path: Path, node: Any, in_params: bool) -> Any:
        if isinstance(node, nnx.Variable):
            node = node.get_raw_value()
        if isinstance(node, nnx.State):
            items = {str(k): convert((*path, str(k)), v, True) for k, v in node.items()}
            return items if in_params else {"params": items}
        if jax.tree_util.all_leaves([node]):
            number = numbers.pop(path, None)
            return None if number is None or 0 in leaves[number].shape else number
        return jax.tree.map_with_path(
            lambda more, item: convert(path + to_path(more), item, in_params), node, is_leaf=is_nnx
        )

    skeleton = convert(root, live, False)
    if stray := [spell(path) for path in numbers if starts_with(path, root)]:
        raise StateError(f'Layout "linen" needs an optax state, unlike:{listing(stray)}', stray)
    return skeleton


def _nest(items: Iterable[tuple[Path | None, Any]], tree: Any = None) -> Any:
    tree = {} if tree is None else tree
    for place, item in items:
        if place is not None:
            node = tree
            for key in place[:-1]:
                node = node.setdefault(key, {})
            node[place[-1]] = item
    return tree


_BUILDERS = {
    layouts.NATIVE: _native,
    layouts.MAXTEXT: _maxtext,
    layouts.LINEN: _linen,
    layouts.TRAIN_STATE: _train_state,
    layouts.AS_IS: _train_state,
}
