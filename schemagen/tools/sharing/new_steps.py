"""What `copy` and `average` share: where the values of a new step's leaves come from."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from schemagen.checkpoint.restore.origins import Origin
from schemagen.checkpoint.step_info import READERS
from schemagen.errors import (
    UsageError,
)
from schemagen.plan import layouts
from schemagen.plan.inventory import FROZEN_ITEM, Inventory, Leaf
from schemagen.plan.layouts.base import AUX_KEY, collisions
from schemagen.plan.paths import Path
from schemagen.plan.spec import Role
from schemagen.state import folders
from schemagen.storage import names
from schemagen.storage.files import Directory
from schemagen.tools.sharing.bases import find_frozen
from schemagen.tools.sharing.leaf_values import LeafValues, StoredLeaf
from schemagen.tools.sharing.streaming import NewStep


def valueless(leaves: Iterable[Leaf]) -> list[Leaf]:
    return [leaf for leaf in leaves if leaf.is_checksum_only and 0 not in leaf.shape]


def frozen_values(origin: Origin, leaves: Sequence[Leaf], base: Directory | None) -> LeafValues:
    frozen = valueless(leaves)
    if frozen:
        return find_frozen(origin, frozen, base)
    if base is not None and not any(leaf.role is Role.FROZEN for leaf in leaves):
        raise UsageError(f"A base gives Frozen values, and this copy of {origin.name} has none.")
    return {}


def stored_values(origin: Origin, leaves: Sequence[Leaf]) -> LeafValues:
    reader = origin.open()
    written = [leaf for leaf in leaves if leaf.disk is not None and 0 not in leaf.shape]
    return {leaf.path: StoredLeaf(origin, reader, leaf) for leaf in written}


def new_step(origin: Origin, leaves: Sequence[Leaf], values: LeafValues) -> NewStep:
    assert origin.copy is not None
    stored = origin.manifest.inventory
    placed = []
    for leaf in leaves:
        disk = (leaf.disk_in_tree or _place_frozen(leaf, stored)) if leaf.path in values else None
        placed.append(leaf._replace(disk=disk))
    if not values:
        raise UsageError(f"These collections of {origin.name} hold no array.")
    for _, text in collisions(placed):
        raise UsageError(f"{origin.name} cannot be copied: {text}.")
    for name, extra in origin.manifest.extras.items():
        if extra.kind == "item":
            folders.read(origin.copy.place / name, extra)
    history = origin.manifest.history
    if len(leaves) < len(origin.manifest.without_plain_items().leaves):
        # No whole step is an earlier form of a part.
        history = replace(history, outlines=())
    manifest = replace(
        origin.manifest, inventory=replace(stored, leaves=tuple(placed)), history=history
    )
    place = origin.copy.place
    number = names.saved_under(place.name) or 0
    # From a disk, threads gain nothing and scatter the buffers over more memory.
    threads = READERS if place.is_remote else 0
    sources = {place}.union(*(each.sources for each in values.values()))
    return NewStep(number, place, manifest, values, threads, sorted(sources))


def _place_frozen(leaf: Leaf, stored: Inventory) -> Path:
    layout = layouts.named(stored.layout)
    if not layout.item:  # The old code expects nothing more in its items.
        return (FROZEN_ITEM, *leaf.path)
    if layout.own_tree:
        return leaf.path
    if layout.one_model:
        return (AUX_KEY, *leaf.path)
    return (leaf.collection, *leaf.path)
