"""Gives the leaves of another writer's checkpoint the paths and roles that they have in the state.

Such a checkpoint lists only paths on disk, such as `params/w/value`. A checkpoint of ours in the
same run says which leaf lies there, and so does a schema's lock.
"""

from collections.abc import Mapping
from dataclasses import replace

from schemagen.checkpoint.record import newest_manifest
from schemagen.checkpoint.restore.origins import Origin
from schemagen.errors import MismatchError
from schemagen.plan import dtypes, layouts
from schemagen.plan.explain import mismatch_error
from schemagen.plan.inventory import Inventory, Leaf
from schemagen.plan.paths import Path
from schemagen.plan.planner import Request
from schemagen.plan.resolve import resolve
from schemagen.plan.spec import Role, Spec
from schemagen.storage import names
from schemagen.storage.run import Run

_MAX_NEIGHBOURS = 64  # How many later checkpoints are searched for one of ours.


def labelled_by_run(origin: Origin) -> Origin:
    """Labels a checkpoint like the nearest one that schemagen has saved to the same run, if any."""
    if origin.copy is None or origin.manifest.inventory.guarantees.state_paths:
        return origin
    place = origin.copy.place
    step = names.saved_under(place.name)
    if step is None:
        return origin
    run = Run(place.parent.url, step_name=names.format_of(place.name))
    entries = place.parent.list() or {}
    numbers = {name: run.number_of(name) for name in entries}
    distances = {name: abs(number - step) for name, number in numbers.items() if number is not None}
    nearest = sorted(distances, key=distances.__getitem__)[:_MAX_NEIGHBOURS]
    latest = max(distances, key=lambda name: numbers[name] or 0, default=place.name)
    folders = (found for name in [*nearest, latest] for found in run.scan({name: True}))
    ours = newest_manifest(folders)
    return labelled_like(origin, ours[1].inventory) if ours else origin


def labelled_like(origin: Origin, ours: Inventory) -> Origin:
    """Labels a checkpoint like `ours`, if that has a leaf at each of its places on disk."""
    theirs = origin.manifest.inventory
    if theirs.guarantees.state_paths or not ours.guarantees.state_paths:
        return origin
    stored = origin.manifest.without_plain_items(but=_items_of(ours)).leaves
    by_place = {leaf.disk: leaf for leaf in ours.leaves if leaf.disk}
    # Another writer's paths leave out the name of its main item, and declared items have none.
    for main in [(), *((name,) for name in sorted(_items_of(ours)))]:
        known = [_leaf_at(leaf.path, main, by_place) for leaf in stored]
        if all(known):
            leaves = [_labelled(x, like) for x, like in zip(stored, known, strict=True) if like]
            return _with_leaves(origin, ours, leaves)
    return origin


def _items_of(inventory: Inventory) -> set[str]:
    if layouts.named(inventory.layout) is not layouts.ITEMS:
        return set()
    return {leaf.disk[0] for leaf in inventory.leaves if leaf.disk}


def _leaf_at(path: Path, main: Path, by_place: Mapping[Path, Leaf]) -> Leaf | None:
    return by_place.get(main + path) or by_place.get(path)


def labelled_by_lock(spec: Spec, locked: Inventory, origin: Origin) -> Origin:
    """Labels a checkpoint by a plan that restores it into a schema's lock, or raises."""
    if origin.manifest.inventory.guarantees.state_paths:
        return origin
    plan = resolve(Request(spec, origin.manifest.leaves_for(spec, locked), locked))
    if plan.problems:
        raise mismatch_error(plan, origin.name)
    sources = {load.wanted.path: load for load in plan.loads}
    leaves = []
    for leaf, planned in zip(locked.leaves, plan.request.wanted.leaves, strict=True):
        load = sources.get(planned.path)
        if load is None or leaf.role is Role.EPHEMERAL:
            continue
        if load.source.parts or load.resized or load.cast:
            raise MismatchError(
                f"{origin.name} cannot be averaged: a migration changes its arrays."
            )
        leaves.append(_labelled(load.source.leaf, leaf))
    return _with_leaves(origin, locked, leaves)


def _labelled(stored: Leaf, like: Leaf) -> Leaf:
    """Returns a stored leaf with the labels of `like`. Raw key data becomes a key again."""
    leaf = like._replace(disk=stored.disk, checksum=stored.checksum, value=None)
    is_key_data = (stored.shape, stored.dtype) == dtypes.raw_form(like.shape, like.dtype)
    if dtypes.is_key(like.dtype) and is_key_data:
        return leaf
    return leaf._replace(shape=stored.shape, dtype=stored.dtype)


def _with_leaves(origin: Origin, like: Inventory, leaves: list[Leaf]) -> Origin:
    layout = origin.manifest.inventory.layout
    inventory = Inventory(tuple(leaves), like.schema, like.version, layout)
    return origin._replace(manifest=replace(origin.manifest, inventory=inventory))
