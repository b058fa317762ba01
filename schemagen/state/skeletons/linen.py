"""The skeleton of the tree that a Linen TrainState saves, built from an NNX state."""

import functools
from typing import Any

import jax

from schemagen.errors import StateError, listing
from schemagen.plan.layouts import find_roots
from schemagen.plan.paths import (
    Path,
    format_path,
    starts_with,
)
from schemagen.plan.spec import Role
from schemagen.state.containers import Keys, child, to_path
from schemagen.state.leaves import is_nnx_state, is_variable
from schemagen.state.skeletons.base import SkeletonInputs


def skeleton(inputs: SkeletonInputs) -> Any:
    """Builds a Linen TrainState's tree, and adds the moments' `params` level to the places."""
    has_optimizer = any(leaf.role in (Role.OPT_STATE, Role.STEP) for leaf in inputs.leaves)
    if is_nnx_state(inputs.flat.root) and has_optimizer:
        return None
    tree = inputs.nested_dicts()
    opt_state = _linen_opt_state(inputs)
    if opt_state is not None:
        tree["opt_state"] = opt_state
    for key_path, number in jax.tree.leaves_with_path(tree):
        inputs.places[number] = to_path(key_path)
    return tree


def _linen_opt_state(inputs: SkeletonInputs) -> Any:
    """Builds Optax's own tree, empty states included, with each parameter tree under "params"."""
    flat, leaves = inputs.flat, inputs.leaves
    root = find_roots(inputs.router.spec, leaves).opt_state
    unplaced = {}
    for number, leaf in enumerate(leaves):
        if leaf.role is Role.OPT_STATE:
            unplaced[leaf.path] = number
    root_keys: Keys = root
    if unplaced:  # A node's keys have the integers that a path spells as strings.
        first_slot = flat.slots[min(unplaced.values())]
        root_keys = first_slot.node.keys[: len(root)]
    try:
        live = functools.reduce(child, root_keys, flat.root)
    except (AttributeError, KeyError):
        return None  # The state is a model without an optimizer.

    def convert(path: Path, node: Any, in_params: bool) -> Any:
        if is_variable(node):
            node = node.get_raw_value()
        if is_nnx_state(node):
            items = {}
            for key, value in node.items():
                items[str(key)] = convert((*path, str(key)), value, in_params=True)
            if in_params:
                return items
            return {"params": items}
        if jax.tree_util.all_leaves([node]):
            number = unplaced.pop(path, None)
            if number is None or 0 in leaves[number].shape:
                return None
            return number
        return jax.tree.map_with_path(
            lambda keys, item: convert(path + to_path(keys), item, in_params),
            node,
            is_leaf=_is_state_or_variable,
        )

    skeleton = convert(root, live, in_params=False)
    stray = [format_path(path) for path in unplaced if starts_with(path, root)]
    if stray:
        raise StateError(f'Layout "linen" needs an optax state, unlike:{listing(stray)}', stray)
    return skeleton


def _is_state_or_variable(node: object) -> bool:
    return is_nnx_state(node) or is_variable(node)
