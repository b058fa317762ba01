"""The skeleton of the tree that MaxText saves."""

from typing import Any, NamedTuple

import jax

from schemagen.plan import layouts
from schemagen.plan.inventory import Leaf
from schemagen.plan.layouts import find_roots
from schemagen.plan.paths import (
    Path,
    is_index,
    starts_with,
)
from schemagen.state.generators import is_generator
from schemagen.state.leaves import is_variable
from schemagen.state.skeletons.base import SkeletonInputs, insert


class _Verbatim(NamedTuple):
    """A subtree whose keys stay as they are."""

    pytree: Any


def skeleton(inputs: SkeletonInputs) -> Any:
    """Builds MaxText's tree, which keeps integer keys and has a list for the optimizer's chain."""
    tree = inputs.nested_dicts()
    for place, pytree in _pytrees_in_variables(inputs).items():
        insert(tree, place, _Verbatim(pytree))
    tree = {key: _with_integer_keys(value) for key, value in tree.items()}
    chain = tree.get("opt_state")
    if isinstance(chain, dict) and all(isinstance(key, int) for key in chain):
        tree["opt_state"] = [chain.get(index) for index in range(max(chain) + 1)]
    return tree


def _pytrees_in_variables(inputs: SkeletonInputs) -> dict[Path, Any]:
    """Returns the pytrees inside Variables, such as a masked moment, which MaxText keeps whole."""
    router, flat = inputs.router, inputs.flat
    roots = find_roots(router.spec, inputs.leaves)
    with_generator = {id(slot.node) for slot in flat.slots if is_generator(slot.leaf)}
    numbered_nodes = flat.nodes_with(inputs.written_numbers())
    pytrees = {}
    for node, numbered in zip(flat.tree.nodes, numbered_nodes, strict=True):
        if not is_variable(numbered) or id(node) in with_generator:
            continue
        if jax.tree_util.all_leaves([node.item.get_raw_value()]):
            continue
        path = tuple(map(str, node.keys))
        claims = router.claims(path, inputs.type_name(numbered))
        if len(claims) != 1 or not claims[0].collection.role.saved:
            continue
        whole = Leaf(path, (), "", role=claims[0].collection.role)
        place = layouts.MAXTEXT.place(whole, roots, router.ancestry)
        inner_places = [inputs.places[number] or () for number in jax.tree.leaves(numbered)]
        if all(starts_with(inner, place) for inner in inner_places):
            pytrees[place] = numbered.get_raw_value()
    return pytrees


def _with_integer_keys(node: Any) -> Any:
    if isinstance(node, _Verbatim):
        return node.pytree
    if not isinstance(node, dict):
        return node
    converted = {key: _with_integer_keys(value) for key, value in node.items()}
    if all(is_index(key) and str(int(key)) == key for key in node):
        return {int(key): value for key, value in converted.items()}
    return converted
