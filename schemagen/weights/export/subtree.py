"""Resolves an export of one subtree of the state, for `export --only`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from schemagen.errors import UsageError, did_you_mean, listing
from schemagen.plan.inventory import Leaf
from schemagen.plan.mappings import Tensor
from schemagen.plan.moments import mirror
from schemagen.plan.paths import Path, format_path, parse_pattern
from schemagen.plan.spec import Role, Spec
from schemagen.weights.export.options import without
from schemagen.weights.mapping.resolution import Resolution, entries_for, resolve_mapping


class Selection(NamedTuple):
    """What an export writes, and the leaves whose values it takes from other ones."""

    resolution: Resolution
    stand_ins: Mapping[Path, Path]  # For a leaf of the model, the leaf of its EMA.


def select(spec: Spec, mapping: str | None, leaves: Sequence[Leaf], only: str | None) -> Selection:
    """Resolves the mapping for all leaves, or for those under the path `only`.

    Without a mapping, `ema/fc/bias` under `ema` becomes the tensor `fc.bias`. With one, a subtree
    that it does not map takes the place of the module that it mirrors.
    """
    entries = entries_for(spec, mapping, leaves)
    if only is None:
        return Selection(resolve_mapping(entries, leaves), {})
    prefix = parse_pattern(only)
    inside = _under(prefix, leaves)
    if not spec.mappings:
        named = {leaf.path: leaf.path[len(prefix) :] or leaf.path[-1:] for leaf in inside}
        own = [Tensor(".".join(name), format_path(path)) for path, name in named.items()]
        return Selection(resolve_mapping(own, inside), {})

    resolution = resolve_mapping(entries, leaves)
    mapped = resolution.pairings.keys() | resolution.factors()
    if any(leaf.path in mapped for leaf in inside):
        return Selection(_within(resolution, prefix), {})
    root = _mirrored(prefix, inside, [leaf for leaf in leaves if leaf.path in mapped])
    twins = {root + leaf.path[len(prefix) :]: leaf for leaf in inside}
    typed = [x._replace(dtype=twins[x.path].dtype) if x.path in twins else x for x in leaves]
    stand_ins = {path: leaf.path for path, leaf in twins.items()}
    return Selection(_within(resolve_mapping(entries, typed), root, but=prefix), stand_ins)


def _under(prefix: Path, leaves: Sequence[Leaf]) -> list[Leaf]:
    saved = [x for x in leaves if x.role is not Role.EPHEMERAL and not x.is_random]
    inside = [leaf for leaf in saved if leaf.path[: len(prefix)] == prefix]
    if not inside:
        others = {format_path(leaf.path[: len(prefix)]) for leaf in saved}
        hint = did_you_mean(format_path(prefix), others) or "."
        raise UsageError(f"--only names {format_path(prefix)!r}, which holds no weights{hint}")
    return inside


def _within(resolution: Resolution, root: Path, but: Path | None = None) -> Resolution:
    """Returns the part of a resolution that lies under `root`, and not under `but`."""
    inside, outside = [], []
    for leaf in resolution.leaves:
        is_excepted = but is not None and leaf.path[: len(but)] == but
        if leaf.path[: len(root)] == root and not is_excepted:
            inside.append(leaf)
        else:
            outside.append(leaf.path)
    return replace(without(resolution, tuple(outside)), leaves=inside)


def _mirrored(prefix: Path, inside: Sequence[Leaf], mapped: Sequence[Leaf]) -> Path:
    """Returns the one mapped module for all of whose Params the subtree has a value."""
    tails = {leaf.path[len(prefix) :]: leaf.shape for leaf in inside}
    unprefixed = [leaf._replace(path=leaf.path[len(prefix) :]) for leaf in inside]
    roots = [root for tree in mirror(unprefixed, mapped) if not tree.prefix for root in tree.roots]
    problem = f"The mapping has no tensor for {format_path(prefix)!r}"
    if len(roots) != 1:
        raise UsageError(f"{problem}, nor for exactly one module with the same leaves.")
    (root,) = roots
    unlike = []
    for leaf in mapped:
        shape = tails.get(leaf.path[len(root) :])
        is_needed = leaf.role is Role.PARAMS or shape is not None
        if leaf.path[: len(root)] == root and is_needed and shape != leaf.shape:
            unlike.append(format_path(leaf.path))
    if unlike:
        raise UsageError(f"{problem}, which has no leaf like these:{listing(unlike, 8)}", unlike)
    return root
