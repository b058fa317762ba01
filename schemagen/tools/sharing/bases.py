"""Finds the values of a step's Frozen leaves by their checksums, since there is no schema."""

import functools
import itertools
from collections.abc import Sequence

from schemagen import hosts
from schemagen.checkpoint import holders
from schemagen.checkpoint.restore.origins import Origin, read_step
from schemagen.errors import MismatchError, listing
from schemagen.history.frozen import find_counterparts
from schemagen.plan import dtypes
from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import spell
from schemagen.storage.files import Directory
from schemagen.storage.run import Run
from schemagen.tools.sharing.leaf_values import LeafValues, StoredLeaf, checksum_of
from schemagen.tools.sharing.published_bases import search_published
from schemagen.weights.published import is_published


def find_frozen(origin: Origin, frozen: Sequence[Leaf], base: Directory | None) -> LeafValues:
    """From the steps of the run that hold them, and else from `base`, which must have the rest."""
    found = _in_holders(origin, frozen)
    rest = [leaf for leaf in frozen if leaf.path not in found]
    if base is None:
        return found
    if is_published(base):
        return found | _in_published(origin, rest, base)
    other = read_step(Run(base), None, lambda other: other, hosts.alone)
    found |= _search(other, rest)
    theirs = find_counterparts(
        other.manifest.inventory.leaves, [x for x in rest if x.path not in found]
    )
    held = _in_holders(other, list(theirs.values()))
    found |= {path: held[leaf.path] for path, leaf in theirs.items() if leaf.path in held}
    lacking = [spell(leaf.path) for leaf in rest if leaf.path not in found]
    if lacking:
        raise MismatchError(
            f"{origin.name} was trained on other Frozen weights than {other.name} has."
            f"{origin.manifest.history.frozen.hint()} It lacks the values of:{listing(lacking)}",
            lacking,
        )
    return found


def _in_published(origin: Origin, frozen: Sequence[Leaf], base: Directory) -> LeafValues:
    found = search_published(base, frozen)
    lacking = [spell(leaf.path) for leaf in frozen if leaf.path not in found]
    if lacking:
        raise MismatchError(
            f"No tensor of {base} has the values of these Frozen leaves of {origin.name}."
            f"{origin.manifest.history.frozen.hint()} If a mapping stacks, splits or permutes "
            "them, save what `import_weights` gives under a schema in which they are Params, and "
            "pass that step:" + listing(lacking),
            lacking,
        )
    return found


def _in_holders(origin: Origin, frozen: Sequence[Leaf]) -> LeafValues:
    by_path = {leaf.path: leaf for leaf in frozen}
    found: LeafValues = {}
    for held, holder in holders.open_holders(origin, by_path, origin.manifest.inventory):
        found |= _search(holder, [by_path[path] for path in held.leaves])
    return found


def _search(origin: Origin, frozen: Sequence[Leaf]) -> LeafValues:
    reader = origin.open()
    by_shape: dict[dtypes.Shape, list[Leaf]] = {}
    for stored in origin.manifest.inventory.leaves:
        if stored.disk is not None and stored.dtype != dtypes.OPAQUE:
            by_shape.setdefault(stored.shape, []).append(stored)

    @functools.cache
    def checksum_as(stored: Leaf, dtype: str) -> int | None:
        if stored.dtype == dtype and stored.checksum is not None:
            return stored.checksum
        is_convertible = dtypes.is_floating(stored.dtype) and dtypes.is_floating(dtype)
        if stored.dtype != dtype and not is_convertible:
            return None
        try:
            return checksum_of(StoredLeaf(origin, reader, stored, dtype), stored.shape)
        except MismatchError:  # Its values do not fit that type.
            return None

    found: LeafValues = {}
    readable = [leaf for leaves in by_shape.values() for leaf in leaves]
    equals = find_counterparts(readable, frozen)
    namesakes = {leaf.path: leaf for leaf in readable}
    for leaf in frozen:
        # The likeliest come first, as each that is tried may have to be read.
        likeliest = filter(None, (equals.get(leaf.path), namesakes.get(leaf.path)))
        for stored in itertools.chain(likeliest, by_shape.get(leaf.shape, [])):
            if stored.shape == leaf.shape and checksum_as(stored, leaf.dtype) == leaf.checksum:
                found[leaf.path] = StoredLeaf(origin, reader, stored, leaf.dtype)
                break
    return found
