"""Builds skeletons: on-disk trees with the number of a slot in place of each array."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from schemagen.errors import SchemaError, StateError, listing
from schemagen.plan import layouts
from schemagen.plan.inventory import Leaf
from schemagen.plan.layouts import find_roots
from schemagen.plan.paths import (
    Path,
    any_covers,
    format_path,
    is_index,
    parse_patterns,
    starts_with,
)
from schemagen.plan.routing import Router
from schemagen.plan.spec import Role
from schemagen.state.flat import Flat
from schemagen.state.generators import is_generator
from schemagen.state.leaves import is_nnx_state, is_variable
from schemagen.state.nodes import Keys, child, contents_of, to_path

_LEFT_OUT = -1  # Marks a slot to remove. None cannot, since a state may hold None itself.


def _numbered_tree(flat: Flat, numbers: Iterable[int | None]) -> Any:
    """Returns the state's tree with each slot replaced by its item of `numbers`."""
    contents: list[Any] = []
    for slot, number in zip(flat.slots, numbers, strict=True):
        has_algorithm = number is not None and is_generator(slot.leaf)
        contents.append({slot.path[-1]: number} if has_algorithm else number)
    return flat.outline(contents, lambda structure: None)


def own_tree(flat: Flat, numbers: Iterable[int | None], *, pure_dicts: bool = False) -> Any:
    """Returns the state's tree as Orbax would store it, with a slot's number for each array.

    A slot whose number is None is left out. With `pure_dicts`, a Variable adds no level.
    """
    marked = [_LEFT_OUT if number is None else number for number in numbers]
    return _pruned(_numbered_tree(flat, marked), pure_dicts)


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


class _SkeletonInputs(NamedTuple):
    """What a skeleton is built from. `leaves` and `places` have one item for each slot."""

    router: Router
    flat: Flat
    leaves: Sequence[Leaf]
    places: list[Path | None]  # Where the layout puts each leaf, if it is written.
    type_name: Callable[[object], str]

    def written_numbers(self) -> list[int | None]:
        """The number of each slot, or None for one that is not written."""
        return [number if place else None for number, place in enumerate(self.places)]

    def nested_dicts(self) -> dict[Any, Any]:
        tree: dict[Any, Any] = {}
        for number, place in enumerate(self.places):
            if place is not None:
                _insert(tree, place, number)
        return tree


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
    skeleton = _BUILDERS[layout](_SkeletonInputs(router, flat, leaves, places, type_name))
    placed = tuple(leaf._replace(disk=place) for leaf, place in zip(leaves, places, strict=True))
    return placed, skeleton


def own_paths(flat: Flat) -> list[Path]:
    """Returns the path of each slot in the state's own tree, where a Variable adds a level."""
    paths = [slot.path for slot in flat.slots]
    if any(slot.variable is not None for slot in flat.slots):
        for keys, number in jax.tree.leaves_with_path(_numbered_tree(flat, range(len(paths)))):
            paths[number] = to_path(keys)
    return paths


def _train_state(inputs: _SkeletonInputs) -> Any:
    return _numbered_tree(inputs.flat, inputs.written_numbers())


def _native(inputs: _SkeletonInputs) -> Any:
    tree = inputs.nested_dicts()
    collections = inputs.router.spec.collections
    names = [collection.name for collection in collections if collection.role.saved]
    return {name: tree.get(name, {}) for name in names}


def _items(inputs: _SkeletonInputs) -> Any:
    """Builds one tree for each declared Orbax item, and updates the places of their leaves."""
    spec, numbers = inputs.router.spec, inputs.written_numbers()
    beside = parse_patterns(spec.beside)
    # `beside` names the leaves that are left out of the declared items. The last loop adds them.
    for number, leaf in enumerate(inputs.leaves):
        if any_covers(beside, leaf.path):
            numbers[number] = None
    own = own_tree(inputs.flat, numbers, pure_dicts=spec.pure_dicts)
    items = {name: _subtree_at(own, root) for name, root in spec.item_roots.items()}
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
            _insert(items, place, number)
    return items


class _Verbatim(NamedTuple):
    """A subtree whose keys stay as they are."""

    pytree: Any


def _maxtext(inputs: _SkeletonInputs) -> Any:
    """Builds MaxText's tree, which keeps integer keys and has a list for the optimizer's chain."""
    tree = inputs.nested_dicts()
    for place, pytree in _pytrees_in_variables(inputs).items():
        _insert(tree, place, _Verbatim(pytree))
    tree = {key: _with_integer_keys(value) for key, value in tree.items()}
    chain = tree.get("opt_state")
    if isinstance(chain, dict) and all(isinstance(key, int) for key in chain):
        tree["opt_state"] = [chain.get(index) for index in range(max(chain) + 1)]
    return tree


def _pytrees_in_variables(inputs: _SkeletonInputs) -> dict[Path, Any]:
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


def _linen(inputs: _SkeletonInputs) -> Any:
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


def _linen_opt_state(inputs: _SkeletonInputs) -> Any:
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


def _insert(tree: dict[Any, Any], place: Path, item: Any) -> None:
    for key in place[:-1]:
        tree = tree.setdefault(key, {})
    tree[place[-1]] = item


_BUILDERS = {
    layouts.NATIVE: _native,
    layouts.ITEMS: _items,
    layouts.MAXTEXT: _maxtext,
    layouts.LINEN: _linen,
    layouts.TRAIN_STATE: _train_state,
    layouts.AS_IS: _train_state,
}
