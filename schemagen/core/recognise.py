"""Recognisers: ways to read a tree that has no manifest as an inventory of logical leaves.

Each recogniser looks at the tree's structure and yields the logical path of every stored leaf,
once for each way in which it could be meant. The planner then decides which way fits.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from schemagen.core import dtypes
from schemagen.core.inventory import Inventory, Leaf
from schemagen.core.layouts.base import AUX_KEY, Roots, find_roots
from schemagen.core.moments import mirror
from schemagen.core.paths import Path, covers, is_index, starts_with
from schemagen.core.pathtree import PathTree
from schemagen.core.spec import Role, Spec
from schemagen.core.vartypes import ARRAY


class Reading(NamedTuple):
    form: str
    inventory: Inventory
    contested: dict[Path, Path]  # Leaves left at their disk path, as two claim one logical path.


class _Context(NamedTuple):
    spec: Spec
    wanted: dict[Path, Leaf]
    roots: Roots


_Recognised = Iterator[tuple[str, list[Leaf]]]


def readings(tree: Sequence[Leaf], wanted: Inventory, spec: Spec) -> Iterator[Reading]:
    """The distinct readings of `tree`, whose leaves have their disk path as `path`."""
    context = _Context(spec, {x.path: x for x in wanted.leaves}, find_roots(spec, wanted.leaves))
    tree = _mark_rng_state(tree)
    seen = set()
    for recogniser in _RECOGNISERS:
        for form, leaves in recogniser(tree, context):
            if (paths := tuple(leaf.path for leaf in leaves)) not in seen:
                seen.add(paths)
                yield _finish(form, leaves, context)


def as_nnx_twin(leaves: Sequence[Leaf], spec: Spec) -> list[Leaf]:
    """A TrainState's leaves, with the paths and roles that they would have in NNX."""
    context = _Context(spec, {}, find_roots(spec, ()))
    tree = [x._replace(path=x.disk or x.path, disk=x.disk or x.path, role=None) for x in leaves]
    twins = _finish("", next(_linen(tree, context), ("", tree))[1], context).inventory.leaves
    pairs = zip(leaves, twins, strict=True)
    return [x._replace(path=twin.path, role=twin.role or Role.AUX) for x, twin in pairs]


def as_own_tree(leaves: Sequence[Leaf], wanted: Sequence[Leaf]) -> list[Leaf]:
    """The inverse, for stored leaves. One of size zero has no place on disk to tell its path."""
    places = {leaf.disk: leaf.path for leaf in wanted}
    suffix = ("value",) if any(leaf.type != ARRAY for leaf in wanted) else None
    return [
        x._replace(path=places.get(x.disk) or (x.disk[:-1] if x.disk[-1:] == suffix else x.disk))
        for x in leaves
        if x.disk
    ]


def _own_layout(tree: Sequence[Leaf], context: _Context) -> _Recognised:
    """What `to_checkpoint` gives for this very target, saved by the trainer's own manager."""
    places = {leaf.disk: leaf.path for leaf in context.wanted.values()}
    if all(leaf.path in places for leaf in tree):
        yield "this schema's tree", [leaf._replace(path=places[leaf.path]) for leaf in tree]


def _native(tree: Sequence[Leaf], context: _Context) -> _Recognised:
    """One subtree per collection, of a state that has changed since."""
    collections = {c.name: c for c in context.spec.collections}
    if all(leaf.path[0] in collections for leaf in tree):
        leaves = []
        for leaf in tree:
            collection = collections[leaf.path[0]]
            path = leaf.path[1:] or (
                context.roots.step if collection.role is Role.STEP else leaf.path
            )
            spare = leaf.spare or collection.name == AUX_KEY
            leaves.append(leaf._replace(path=path, role=collection.role, spare=spare))
        yield "the native layout", leaves


def _linen(tree: Sequence[Leaf], context: _Context) -> _Recognised:
    """A Linen TrainState, a dict of Linen variables, or MaxText's tree."""
    variables = [leaf for leaf in tree if leaf.path[0] == "params" and len(leaf.path) > 1]
    if not variables:
        return
    split_names = _name_splitter(context)
    if any(leaf.path[1] == "params" and len(leaf.path) > 2 for leaf in variables):
        tree_without_level = _drop_collection_level(tree, variables)
        wrapped = [_from_linen(leaf, context.roots, True) for leaf in tree_without_level]
        yield 'Linen with params={"params": ...}', split_names(wrapped)
    yield (
        "Linen with bare params",
        split_names([_from_linen(x, context.roots, False) for x in tree]),
    )


def _from_linen(leaf: Leaf, roots: Roots, wrapped: bool) -> Leaf:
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
    """Moments that mirror all of `params` repeat its level of collections; NNX has none."""
    replaced = {}
    for prefix, roots, moments in mirror([x for x in tree if x.path[0] == "opt_state"], variables):
        if ("params",) in roots:
            for leaf in moments:
                collection, *rest = leaf.path[len(prefix) :]
                spare = collection != "params"
                replaced[leaf.path] = leaf._replace(path=(*prefix, *rest), spare=spare)
    return [replaced.get(leaf.path, leaf) for leaf in tree]


def _name_splitter(context: _Context) -> Callable[[list[Leaf]], list[Leaf]]:
    """Linen's `layers_0` is NNX's `layers/0`, wherever the target has a list of that name."""
    lists, names = set[str](), set[str]()
    for path in context.wanted:
        names.update(path)
        lists.update(a for a, b in itertools.pairwise(path) if is_index(b))
    target = PathTree((path, None) for path in context.wanted)

    def split(path: Path) -> Path:
        result: Path = ()
        node: PathTree[None] | None = target
        for key in path:
            name, _, index = key.rpartition("_")
            # Off the target's paths (under a name that an edit will change), any such list counts.
            known = key in node.children if node else key in names
            keys = (name, index) if name in lists and is_index(index) and not known else (key,)
            for each in keys:
                node = node.children.get(each) if node else None
            result += keys
        return result

    return lambda leaves: [leaf._replace(path=split(leaf.path)) for leaf in leaves]


def _nnx(tree: Sequence[Leaf], context: _Context) -> _Recognised:
    """Plain `nnx.state` of a training state, of an optimizer that owns its model, or of a model."""
    spellings = [("nnx.state", list(tree))]
    if any(leaf.path[-1] == "value" for leaf in tree):
        bare = [leaf._replace(path=_without_value(leaf.path, context)) for leaf in tree]
        spellings.insert(0, ("nnx.state with the `value` suffix", bare))
    model = context.roots.model
    for form, leaves in spellings:
        yield form, leaves
        tops = {leaf.path[0] for leaf in leaves}
        if "model" in tops and tops & {"opt_state", "step"}:
            yield f"{form}, of an optimizer", [_from_optimizer(x, context.roots) for x in leaves]
        elif model and model[0] not in tops:
            yield f"{form}, of a model", [x._replace(path=model + x.path) for x in leaves]


def _without_value(path: Path, context: _Context) -> Path:
    if len(path) > 1 and path[-1] == "value":
        return path[:-1]
    # A Variable that holds a pytree has the suffix in the middle; a bare array has none.
    inner = (path[:i] + path[i + 1 :] for i, key in enumerate(path) if key == "value")
    return next((candidate for candidate in inner if candidate in context.wanted), path)


_RECOGNISERS = (_own_layout, _linen, _nnx, _native)


def _mark_rng_state(tree: Sequence[Leaf]) -> list[Leaf]:
    """RNG state is any PRNG key, and each stream: a `key` beside a `count`."""
    by_path = {leaf.path: leaf for leaf in tree}
    rng_state = {leaf.path for leaf in tree if dtypes.is_key(leaf.dtype)}
    for path, leaf in by_path.items():
        suffix = path[-1:] if path[-1] == "value" else ()
        stream = path[: -1 - len(suffix)]
        count = by_path.get((*stream, "count", *suffix))
        is_key = leaf.dtype == "uint32" or dtypes.is_key(leaf.dtype)
        if is_key and path == (*stream, "key", *suffix) and count and count.dtype == "uint32":
            rng_state |= {path, count.path}
    return [leaf._replace(spare=leaf.path in rng_state) for leaf in tree]


def _finish(form: str, leaves: list[Leaf], context: _Context) -> Reading:
    """Labels each leaf as the target and the schema do."""
    claims = Counter(leaf.path for leaf in leaves)
    roots = [
        (prefix, c)
        for c in context.spec.collections
        if c.role in (Role.STEP, Role.OPT_STATE) and c.under
        for prefix in c.prefixes
    ]
    roots.sort(key=lambda root: -len(root[0]))
    labelled, contested = [], {}
    for leaf in leaves:
        if claims[leaf.path] > 1 and leaf.disk is not None:
            contested[leaf.disk] = leaf.path
            leaf = leaf._replace(path=leaf.disk, spare=False, role=None)
        elif twin := context.wanted.get(leaf.path):
            leaf = leaf._replace(type=twin.type, role=twin.role, collection=twin.collection)
        elif owner := next((c for prefix, c in roots if covers(prefix, leaf.path)), None):
            leaf = leaf._replace(role=owner.role, collection=owner.name)
        elif leaf.role is None and starts_with(leaf.path, context.roots.opt_state[:1] or ("",)):
            leaf = leaf._replace(role=Role.OPT_STATE)
        labelled.append(leaf)
    return Reading(form, Inventory(tuple(labelled)), contested)
