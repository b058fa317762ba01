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
from schemagen.core.spec import Role, Spec
from schemagen.runtime.arrays.keypaths import to_path
from schemagen.runtime.state.kinds import NnxState, child

_OPTIMIZER = (Role.OPT_STATE, Role.STEP)


def arrange(
    router: Router, flat: NnxState, leaves: Sequence[Leaf], type_name: Callable[[object], str]
) -> tuple[list[Leaf], Any]:
    """The leaves with their disk paths, and the skeleton.

    Layout "linen" has no skeleton for a bare `nnx.State`, which it can read but not write.
    """
    spec, layout = router.spec, layouts.named(router.spec.layout)
    if obstacle := layout.obstacle(spec):
        raise SchemaError(f"Schema {spec.name!r}: {obstacle}.")
    roots = find_roots(spec, leaves)
    places = [layout.place(x, roots, router.lineage) if x.is_written else None for x in leaves]
    tree: Any = _nest(zip(places, itertools.count()))
    if layout is layouts.NATIVE:
        tree = {c.name: tree.get(c.name, {}) for c in spec.collections if c.role.saved}
    elif layout is layouts.MAXTEXT:
        # MaxText keeps a Variable's own pytree, such as the empty moment of a masked parameter.
        for path, variable, numbers in flat.containers:
            claims = router.claims(path, type_name(variable))
            if len(claims) == 1 and (role := claims[0].collection.role).saved:
                inner = [number if places[number] else None for number in numbers]
                pytree = jax.tree.unflatten(jax.tree.structure(variable.get_raw_value()), inner)
                place = layout.place(Leaf(path, (), "", role=role), roots, router.lineage)
                _nest([(place, _Verbatim(pytree))], tree)
        tree = _maxtext(tree)
    elif isinstance(flat.root, nnx.State) and any(x.role in _OPTIMIZER for x in leaves):
        tree = None
    else:
        if (optimizer := _linen_opt_state(spec, flat, leaves)) is not None:
            tree["opt_state"] = optimizer
        for key_path, number in jax.tree.leaves_with_path(tree):
            places[number] = to_path(key_path)
    return [leaf._replace(disk=disk) for leaf, disk in zip(leaves, places, strict=True)], tree


class _Verbatim(NamedTuple):
    pytree: Any


def _nest(items: Iterable[tuple[Path | None, Any]], tree: Any = None) -> Any:
    tree = {} if tree is None else tree
    for place, item in items:
        if place is not None:
            node = tree
            for key in place[:-1]:
                node = node.setdefault(key, {})
            node[place[-1]] = item
    return tree


def _maxtext(tree: dict[Any, Any]) -> dict[Any, Any]:
    """MaxText keeps NNX's integer keys, and makes a list of the top of the optimizer's chain."""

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


def _linen_opt_state(spec: Spec, flat: NnxState, leaves: Sequence[Leaf]) -> Any:
    """Optax's own structure, empty states included, with each parameter tree under "params"."""
    root = find_roots(spec, leaves).opt_state
    numbers = {x.path: i for i, x in enumerate(leaves) if x.role is Role.OPT_STATE}
    keys = next((flat.slots[i].keys[: len(root)] for i in numbers.values()), root)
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
