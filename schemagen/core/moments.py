"""Finds which leaves of an optimizer mirror which parameters, from structure alone."""

from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

from schemagen.core.dtypes import is_integer, is_key
from schemagen.core.inventory import Leaf
from schemagen.core.paths import Path, parse_pattern
from schemagen.core.spec import MODEL, Role, Spec
from schemagen.core.vartypes import ARRAY

# A suffix that so many modules share identifies none of them.
_MAX_CANDIDATES = 64


class MomentTree(NamedTuple):
    """The moment at `prefix + p` belongs to the parameter at `root + p`.

    There are several `roots` where modules are alike, such as a model and its EMA.
    """

    prefix: Path
    roots: tuple[Path, ...]
    moments: Sequence[Leaf]

    def owners(self, moment: Leaf) -> list[Path]:
        return [root + moment.path[len(self.prefix) :] for root in self.roots]


def moment_trees(leaves: Sequence[Leaf], spec: Spec) -> list[MomentTree]:
    moments = [x for x in leaves if x.role is Role.OPT_STATE and not _is_counter(x)]
    owners = [
        leaf
        for leaf in leaves
        if leaf.role not in (Role.OPT_STATE, Role.STEP)
        and not (leaf.spare or is_key(leaf.dtype) or leaf.type == "nnx.RngCount")
    ]
    weights = {leaf.path for leaf in owners if leaf.role is Role.PARAMS}
    return [_settle(tree, spec, weights) for tree in mirror(moments, owners)]


def _is_counter(leaf: Leaf) -> bool:
    """NNX marks what mirrors no parameter. Elsewhere, a moment is never an integer."""
    return leaf.type == "nnx.OptArray" or (leaf.type == ARRAY and is_integer(leaf.dtype))


def mirror(moments: Sequence[Leaf], owners: Sequence[Leaf]) -> Iterator[MomentTree]:
    """The largest subtrees of `moments` whose paths all recur under one root of `owners`."""
    shapes = {leaf.path: leaf.shape for leaf in owners}
    by_suffix: dict[int, dict[Path, list[Path]]] = {}

    def roots_of(suffix: Path) -> list[Path]:
        if (size := len(suffix)) not in by_suffix:
            by_suffix[size] = defaultdict(list)
            for path in shapes:
                by_suffix[size][path[-size:]].append(path[:-size])
        roots = by_suffix[size].get(suffix, [])
        return roots if len(roots) <= _MAX_CANDIDATES else []

    pending = [(0, moments)] if moments else []
    while pending:
        depth, group = pending.pop()
        probe = max(group, key=lambda leaf: len(leaf.path)).path
        if len(probe) <= depth:
            continue
        # Shapes only rank the candidates: a factored moment has another shape than its owner.
        agreement = {
            root: sum(shapes[root + leaf.path[depth:]] == leaf.shape for leaf in group)
            for root in roots_of(probe[depth:])
            if all(root + leaf.path[depth:] in shapes for leaf in group)
        }
        if agreement:
            best = max(agreement.values())
            roots = tuple(root for root, score in agreement.items() if score == best)
            yield MomentTree(probe[:depth], roots, group)
            continue
        children = defaultdict(list)
        for leaf in group:
            if len(leaf.path) > depth:
                children[leaf.path[depth]].append(leaf)
        pending += [(depth + 1, child) for child in children.values()]


def _settle(tree: MomentTree, spec: Spec, weights: Set[Path]) -> MomentTree:
    """Narrows alike modules to the one that the schema says is optimized."""
    optimizers = spec.with_role(Role.OPT_STATE)
    name = tree.moments[0].collection
    declared = [parse_pattern(c.of) for c in optimizers if c.name == name and c.of is not None]
    if not declared and sum(len(c.prefixes) for c in optimizers) == 1:
        declared = [root for root in (MODEL, ("params",)) if root in tree.roots]
    if declared and declared[0] in tree.roots:
        return tree._replace(roots=(declared[0],))
    owners = zip(tree.roots, tree.owners(tree.moments[0]), strict=True)
    return tree._replace(
        roots=tuple(root for root, owner in owners if owner in weights) or tree.roots
    )
