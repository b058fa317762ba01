"""Recognisers: ways to read a tree that has no manifest as an inventory of logical leaves.

Each recogniser looks at the tree's structure and yields the logical path of every stored leaf,
once for each way in which it could be meant. The planner then decides which way fits. A *logical*
path is the one that a leaf has in the state, whatever its place on disk.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from schemagen.plan import dtypes
from schemagen.plan.inventory import Inventory, Leaf
from schemagen.plan.layouts import AUX_KEY, Roots, find_roots
from schemagen.plan.moments import mirror
from schemagen.plan.paths import Path, PathTree, covers, is_index, starts_with
from schemagen.plan.routing import Selector
from schemagen.plan.spec import ARRAY, Role, Spec

_OPTIMIZER = (Role.OPT_STATE, Role.STEP)


class Reading(NamedTuple):
    """One way to read a stored tree: the name of its form, and its leaves at logical paths."""

    form: str
    inventory: Inventory
    contested: dict[Path, Path]  # Leaves left at their disk path, as two claim one logical path.


class _Context(NamedTuple):
    """The target that a stored tree is read for: its schema, its leaves and their roots."""

    spec: Spec
    wanted: dict[Path, Leaf]
    roots: Roots


class _Candidate(NamedTuple):
    """The stored leaves at their logical paths, if the tree has this form."""

    form: str
    leaves: list[Leaf]


def readings(tree: Sequence[Leaf], wanted: Inventory, spec: Spec) -> Iterator[Reading]:
    """Yields the distinct readings of `tree`, whose leaves have their disk path as `path`."""
    by_path = {leaf.path: leaf for leaf in wanted.leaves}
    context = _Context(spec, by_path, find_roots(spec, wanted.leaves))
    tree = _mark_rng_state(tree)
    seen = set()
    for recogniser in _RECOGNISERS:
        for candidate in recogniser(tree, context):
            paths = tuple(leaf.path for leaf in candidate.leaves)
            if paths not in seen:
                seen.add(paths)
                yield _label(candidate, context)


def as_nnx_twin(leaves: Sequence[Leaf], spec: Spec) -> list[Leaf]:
    """Returns a TrainState's leaves with the paths and roles that they would have in NNX."""
    context = _Context(spec, {}, find_roots(spec, ()))
    tree = []
    for leaf in leaves:
        place = leaf.disk_in_tree or leaf.path
        tree.append(leaf._replace(path=place, disk=place, role=None))
    likeliest = next(_linen(tree, context), _Candidate("a tree without params", tree))
    in_nnx = _label(likeliest, context).inventory.leaves

    twins = []
    for leaf, twin in zip(leaves, in_nnx, strict=True):
        twins.append(leaf._replace(path=twin.path, role=twin.role or Role.AUX))
    return twins


def as_own_tree(leaves: Sequence[Leaf], wanted: Sequence[Leaf]) -> list[Leaf]:
    """Returns stored leaves at their TrainState paths again, which undoes `as_nnx_twin`.

    A leaf of size zero is left out, since it has no place on disk that would tell its path.
    """
    wanted_paths = {leaf.disk: leaf.path for leaf in wanted}
    has_variables = any(leaf.type != ARRAY for leaf in wanted)
    result = []
    for leaf in leaves:
        if not leaf.disk:
            continue
        path = leaf.disk
        if has_variables and path[-1] == "value":
            path = path[:-1]
        result.append(leaf._replace(path=wanted_paths.get(leaf.disk) or path))
    return result


def _own_layout(tree: Sequence[Leaf], context: _Context) -> Iterator[_Candidate]:
    """Recognises the tree of `to_checkpoint` for this target, saved by the trainer's own code."""
    places = {leaf.disk: leaf.path for leaf in context.wanted.values()}
    if all(leaf.path in places for leaf in tree):
        leaves = [leaf._replace(path=places[leaf.path]) for leaf in tree]
        yield _Candidate("this schema's tree", leaves)


def _declared_items(tree: Sequence[Leaf], context: _Context) -> Iterator[_Candidate]:
    """Recognises the items that the schema names. The main item's name is not in its paths."""
    names = context.spec.item_names
    if not names:
        return
    roots = context.spec.item_roots
    places = {leaf.disk: leaf.path for leaf in context.wanted.values()}
    absent = sorted(names - {leaf.path[0] for leaf in tree})
    for main in [None, *absent]:  # None tries the paths as they are.
        leaves = []
        for leaf in tree:
            disk = leaf.path if leaf.path[0] in names or not main else (main, *leaf.path)
            path = places.get(disk) or _path_in_state(disk, roots, context)
            leaves.append(leaf._replace(path=path))
        yield _Candidate("this schema's items", leaves)


def _path_in_state(disk: Path, roots: Mapping[Path, Path], context: _Context) -> Path:
    """Returns the path in the state that a place within a declared item stands for."""
    for place, root in roots.items():
        if starts_with(disk, place):
            return _without_value(root + disk[len(place) :], context)
    return disk


def _native(tree: Sequence[Leaf], context: _Context) -> Iterator[_Candidate]:
    """Recognises one subtree for each collection, even if the state has changed since."""
    collections = {collection.name: collection for collection in context.spec.collections}
    if not all(leaf.path[0] in collections for leaf in tree):
        return
    leaves = []
    for leaf in tree:
        collection = collections[leaf.path[0]]
        if len(leaf.path) > 1:
            path = leaf.path[1:]
        elif collection.role is Role.STEP:
            path = context.roots.step
        else:
            path = leaf.path
        spare = leaf.spare or collection.name == AUX_KEY
        leaves.append(leaf._replace(path=path, role=collection.role, spare=spare))
    yield _Candidate("the native layout", leaves)


def _linen(tree: Sequence[Leaf], context: _Context) -> Iterator[_Candidate]:
    """Recognises a Linen TrainState, a dict of Linen variables, or MaxText's tree."""
    variables = [leaf for leaf in tree if _lies_below(leaf, ("params",))]
    if not variables:
        return
    lists = _ListNames(context.wanted)
    if any(_lies_below(leaf, ("params", "params")) for leaf in variables):
        without_level = _drop_collection_level(tree, variables)
        leaves = [_from_linen(leaf, context.roots, wrapped=True) for leaf in without_level]
        yield _Candidate('Linen with params={"params": ...}', lists.split_all(leaves))
    leaves = [_from_linen(leaf, context.roots, wrapped=False) for leaf in tree]
    yield _Candidate("Linen with bare params", lists.split_all(leaves))


def _lies_below(leaf: Leaf, prefix: Path) -> bool:
    return len(leaf.path) > len(prefix) and starts_with(leaf.path, prefix)


def _from_linen(leaf: Leaf, roots: Roots, *, wrapped: bool) -> Leaf:
    """Returns a leaf of a Linen tree with its NNX path and role.

    `wrapped` says that `params` holds Linen's collections, and not the weights themselves. Then
    `params/params/fc/kernel` becomes `model/fc/kernel`, as `params/fc/kernel` does otherwise.
    """
    top, rest = leaf.path[0], leaf.path[1:]
    if top == "params" and wrapped and len(rest) > 1:
        role = Role.PARAMS if rest[0] == "params" else Role.AUX
        return leaf._replace(path=roots.model + rest[1:], role=role)
    if top == "params" and rest:
        return leaf._replace(path=roots.model + rest, role=Role.PARAMS)
    if top == "batch_stats" and rest:
        return leaf._replace(path=roots.model + rest, role=Role.AUX)
    if top == AUX_KEY and rest:
        return leaf._replace(path=rest, role=Role.AUX, spare=True)
    return _from_optimizer(leaf, roots)


def _from_optimizer(leaf: Leaf, roots: Roots) -> Leaf:
    if leaf.path[0] == "opt_state":
        return leaf._replace(path=roots.opt_state + leaf.path[1:], role=Role.OPT_STATE)
    if leaf.path == ("step",):
        return leaf._replace(path=roots.step, role=Role.STEP)
    return leaf


def _drop_collection_level(tree: Sequence[Leaf], variables: Sequence[Leaf]) -> list[Leaf]:
    """Removes Linen's level of collections from the paths of moments, since NNX has none.

    `opt_state/0/mu/params/fc/kernel` becomes `opt_state/0/mu/fc/kernel`.
    """
    opt_state = [leaf for leaf in tree if leaf.path[0] == "opt_state"]
    replaced = {}
    for found in mirror(opt_state, variables):
        if ("params",) not in found.roots:
            continue
        for leaf in found.moments:
            collection, *rest = leaf.path[len(found.prefix) :]
            spare = collection != "params"
            replaced[leaf.path] = leaf._replace(path=(*found.prefix, *rest), spare=spare)
    return [replaced.get(leaf.path, leaf) for leaf in tree]


class _ListNames:
    """A converter of Linen's `layers_0` to NNX's `layers/0`, where the target has such a list."""

    def __init__(self, wanted: Collection[Path]) -> None:
        self._target = PathTree((path, None) for path in wanted)
        self._all_keys: set[str] = set()
        self._lists: set[str] = set()
        for path in wanted:
            self._all_keys.update(path)
            for parent, child in itertools.pairwise(path):
                if is_index(child):
                    self._lists.add(parent)

    def split_all(self, leaves: Sequence[Leaf]) -> list[Leaf]:
        return [leaf._replace(path=self._split_path(leaf.path)) for leaf in leaves]

    def _split_path(self, path: Path) -> Path:
        result = []
        node: PathTree[None] | None = self._target
        for key in path:
            for segment in self._split_key(key, node):
                result.append(segment)
                if node is not None:
                    node = node.children.get(segment)
        return tuple(result)

    def _split_key(self, key: str, node: PathTree[None] | None) -> Path:
        """Splits `layers_0` in two, unless the target has that very key.

        `node` is None outside the target's paths, as under a name that an edit will change.
        """
        known_keys = self._all_keys if node is None else node.children
        name, _, index = key.rpartition("_")
        if key not in known_keys and name in self._lists and is_index(index):
            return (name, index)
        return (key,)


def _nnx(tree: Sequence[Leaf], context: _Context) -> Iterator[_Candidate]:
    """Recognises `nnx.state` of a training state, of an optimizer with its model, or of a model."""
    spellings = []
    if any(leaf.path[-1] == "value" for leaf in tree):
        bare = [leaf._replace(path=_without_value(leaf.path, context)) for leaf in tree]
        spellings.append(_Candidate("nnx.state with the `value` suffix", bare))
    spellings.append(_Candidate("nnx.state", list(tree)))

    model = context.roots.model
    for whole in spellings:
        yield whole
        tops = {leaf.path[0] for leaf in whole.leaves}
        if "model" in tops and tops & {"opt_state", "step"}:
            leaves = [_from_optimizer(leaf, context.roots) for leaf in whole.leaves]
            yield _Candidate(f"{whole.form}, of an optimizer", leaves)
        elif model and model[0] not in tops:
            leaves = [leaf._replace(path=model + leaf.path) for leaf in whole.leaves]
            yield _Candidate(f"{whole.form}, of a model", leaves)


def _without_value(path: Path, context: _Context) -> Path:
    if len(path) > 1 and path[-1] == "value":
        return path[:-1]
    # A Variable that holds a pytree has the suffix in the middle; a bare array has none.
    for position, key in enumerate(path):
        if key == "value":
            shorter = path[:position] + path[position + 1 :]
            if shorter in context.wanted:
                return shorter
    return path


_RECOGNISERS = (_own_layout, _declared_items, _linen, _nnx, _native)


def _mark_rng_state(tree: Sequence[Leaf]) -> list[Leaf]:
    """Marks RNG state as spare, so that a restore may leave it unread.

    That is any PRNG key, and each pair of sibling leaves named `key` and `count`.
    """
    dtype_at = {leaf.path: leaf.dtype for leaf in tree}
    rng_state = set()
    for leaf in tree:
        if dtypes.is_key(leaf.dtype):
            rng_state.add(leaf.path)
        elif leaf.dtype != "uint32":  # Raw key data is always uint32.
            continue
        count = _count_beside(leaf.path)
        if count is not None and dtype_at.get(count) == "uint32":
            rng_state |= {leaf.path, count}
    return [leaf._replace(spare=leaf.path in rng_state) for leaf in tree]


def _count_beside(key: Path) -> Path | None:
    """Returns where a stream's count would lie, or None if `key` is no path of a stream's key."""
    if key[-1] == "key":
        return (*key[:-1], "count")
    if key[-2:] == ("key", "value"):
        return (*key[:-2], "count", "value")
    return None


def _label(candidate: _Candidate, context: _Context) -> Reading:
    """Gives each leaf the type, role and collection that the target or the schema has for it."""
    claims = Counter(leaf.path for leaf in candidate.leaves)
    selectors = _path_selectors(context.spec)
    labelled = []
    contested = {}
    for leaf in candidate.leaves:
        if claims[leaf.path] > 1 and leaf.disk is not None:
            contested[leaf.disk] = leaf.path
            leaf = leaf._replace(path=leaf.disk, spare=False, role=None)
        elif leaf.path in context.wanted:
            wanted = context.wanted[leaf.path]
            leaf = leaf._replace(type=wanted.type, role=wanted.role, collection=wanted.collection)
        else:
            leaf = _label_unwanted(leaf, selectors, context.roots)
        labelled.append(leaf)
    return Reading(candidate.form, Inventory.of_plain_tree(labelled), contested)


def _path_selectors(spec: Spec) -> list[Selector]:
    """Returns the schema's selectors that name a path, the longest prefix first."""
    selectors = []
    for collection in spec.collections:
        if collection.under:
            selectors += [Selector(collection, None, prefix) for prefix in collection.prefixes]
    return sorted(selectors, key=lambda x: (-len(x.prefix), x.collection.role not in _OPTIMIZER))


def _label_unwanted(leaf: Leaf, selectors: Sequence[Selector], roots: Roots) -> Leaf:
    """Gives a leaf that the target lacks an optimizer's role, if its path says that it has one."""
    for collection, _, prefix in selectors:
        if not covers(prefix, leaf.path):
            continue
        if collection.role not in _OPTIMIZER:
            return leaf
        return leaf._replace(role=collection.role, collection=collection.name)
    optimizer = roots.opt_state[:1]
    if leaf.role is None and optimizer and starts_with(leaf.path, optimizer):
        return leaf._replace(role=Role.OPT_STATE)
    return leaf
