"""Finds which leaves of an optimizer mirror which parameters, from structure alone.

Such a leaf is a *moment*, and the parameter that it mirrors is its *owner*.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

from schemagen.plan.dtypes import is_integer, is_key
from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import Path, is_index, parse_pattern
from schemagen.plan.spec import ARRAY, MODEL, Role, Spec

# A path suffix that more modules than this share identifies none of them, and is ignored.
_MAX_CANDIDATES = 64
_MODELS = [MODEL, ("params",)]  # Where NNX and Linen keep the weights that are trained.


class MomentTree(NamedTuple):
    """A subtree of an optimizer's state that mirrors a module, such as Adam's `mu`.

    The moment at `prefix + p` belongs to the parameter at `root + p`. There are several `roots`
    where modules are alike, such as a model and its EMA.
    """

    prefix: Path
    roots: tuple[Path, ...]
    moments: Sequence[Leaf]

    def owners(self, moment: Leaf) -> list[Path]:
        """Returns the path of the parameter that `moment` belongs to, under each root."""
        return [root + moment.path[len(self.prefix) :] for root in self.roots]


def moment_trees(leaves: Sequence[Leaf], spec: Spec | None) -> list[MomentTree]:
    """Returns the trees of moments among `leaves`, each with the modules that it may mirror."""
    moments = []
    owners = []
    for leaf in leaves:
        if leaf.role is Role.OPT_STATE:
            if not _is_counter(leaf):
                moments.append(leaf)
        elif _may_have_moments(leaf):
            owners.append(leaf)
    weights = {leaf.path for leaf in owners if leaf.role is Role.PARAMS}
    return [_narrow_roots(tree, spec, weights) for tree in mirror(moments, owners)]


def moment_names(leaves: Sequence[Leaf], spec: Spec) -> dict[Path, str]:
    """Maps each moment's path to its tree's name, such as "mu", or to "" if the tree has none."""
    names = {}
    for tree in moment_trees(leaves, spec):
        keys = [key for key in tree.prefix if not is_index(key)]
        name = keys[-1] if keys else ""
        for moment in tree.moments:
            names[moment.path] = name
    return names


def _may_have_moments(leaf: Leaf) -> bool:
    if leaf.role is Role.STEP or leaf.spare:  # A spare leaf is another writer's untrained state.
        return False
    return not is_key(leaf.dtype) and leaf.type != "nnx.RngCount"


def _is_counter(leaf: Leaf) -> bool:
    """Returns whether an optimizer's leaf mirrors no parameter.

    NNX marks such a leaf with its type. Outside NNX, a moment is never an integer.
    """
    return leaf.type == "nnx.OptArray" or (leaf.type == ARRAY and is_integer(leaf.dtype))


class _Owners:
    """The leaves that moments may mirror, indexed by how their paths end."""

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        self._shapes = {leaf.path: leaf.shape for leaf in leaves}
        self._roots_by_length: dict[int, dict[Path, list[Path]]] = {}  # Filled on demand.

    def roots_of(self, suffix: Path) -> list[Path]:
        """Returns the paths under which a leaf lies at `suffix`."""
        length = len(suffix)
        if length not in self._roots_by_length:
            by_suffix = defaultdict(list)
            for path in self._shapes:
                by_suffix[path[-length:]].append(path[:-length])
            self._roots_by_length[length] = by_suffix
        roots = self._roots_by_length[length].get(suffix, [])
        if len(roots) > _MAX_CANDIDATES:
            return []
        return roots

    def agreement(self, root: Path, moments: Sequence[Leaf], depth: int) -> int | None:
        """Counts the moments that have their owner's shape. Returns None if one has no owner."""
        same_shape = 0
        for moment in moments:
            shape = self._shapes.get(root + moment.path[depth:])
            if shape is None:
                return None
            if shape == moment.shape:
                same_shape += 1
        return same_shape

    def best_roots(self, moments: Sequence[Leaf], depth: int, suffix: Path) -> tuple[Path, ...]:
        """Returns the roots that own every moment and match the most shapes.

        `suffix` is one moment's path without its first `depth` keys. It selects the candidates.
        """
        # Shapes only rank the candidates: a factored moment has another shape than its owner.
        by_agreement = defaultdict(list)
        for root in self.roots_of(suffix):
            agreement = self.agreement(root, moments, depth)
            if agreement is not None:
                by_agreement[agreement].append(root)
        if not by_agreement:
            return ()
        return tuple(by_agreement[max(by_agreement)])


def mirror(moments: Sequence[Leaf], owners: Sequence[Leaf]) -> Iterator[MomentTree]:
    """Yields the largest subtrees of `moments` whose paths all recur under a root of `owners`.

    If `opt/mu/fc/bias` and `opt/nu/fc/bias` mirror `model/fc/bias` and the like, there are two
    trees, with the prefixes `opt/mu` and `opt/nu`. Both have the root `model`.
    """
    if not moments:
        return
    index = _Owners(owners)
    pending = [(0, moments)]
    while pending:
        depth, group = pending.pop()
        longest = max(group, key=lambda leaf: len(leaf.path)).path
        if len(longest) <= depth:
            continue
        roots = index.best_roots(group, depth, longest[depth:])
        if roots:
            yield MomentTree(longest[:depth], roots, group)
            continue
        children = defaultdict(list)
        for leaf in group:
            if len(leaf.path) > depth:
                children[leaf.path[depth]].append(leaf)
        for child in children.values():
            pending.append((depth + 1, child))


def _narrow_roots(tree: MomentTree, spec: Spec | None, weights: Set[Path]) -> MomentTree:
    """Narrows alike modules to the one that the schema says is optimized, or else to Params."""
    for root in _declared_roots(spec, tree.moments[0].collection):
        if root in tree.roots:
            return tree._replace(roots=(root,))
    owners = zip(tree.roots, tree.owners(tree.moments[0]), strict=True)
    of_params = tuple(root for root, owner in owners if owner in weights)
    return tree._replace(roots=of_params or tree.roots)


def _declared_roots(spec: Spec | None, collection_name: str) -> list[Path]:
    """Returns the module that an optimizer names with `of=`, or the model for a sole optimizer."""
    if spec is None:
        return _MODELS
    for collection in spec.with_role(Role.OPT_STATE):
        if collection.name == collection_name and collection.of is not None:
            return [parse_pattern(collection.of)]
    if len(spec.prefixes_of(Role.OPT_STATE)) == 1:
        return _MODELS
    return []
