"""Finds the steps of a run that hold the values of another step's Frozen leaves."""

import collections
import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from schemagen import hosts
from schemagen.checkpoint import readers
from schemagen.checkpoint.manifest import Manifest
from schemagen.checkpoint.restore.origins import Copy, Origin, read_copy
from schemagen.errors import DamageError
from schemagen.history.frozen import Holder, find_counterparts
from schemagen.plan.inventory import Inventory, Leaf
from schemagen.plan.paths import Path
from schemagen.storage.files import Place
from schemagen.storage.listing import Status
from schemagen.storage.run import Run


class Held(NamedTuple):
    """One step, and the leaves that it holds. Either all of them name their array, or none."""

    place: Place
    leaves: dict[Path, Holder]

    def view(self, origin: Origin, like: Inventory) -> Origin:
        """The step as a base that has just these leaves, at the paths that they have in `like`."""
        if not all(holder.disk for holder in self.leaves.values()):
            return origin  # The schema's migrations have to find them.
        stored = {leaf.disk: leaf for leaf in origin.manifest.inventory.leaves}
        found = [
            stored[x.disk]._replace(path=path)
            for path, x in self.leaves.items()
            if x.disk in stored
        ]
        inventory = replace(like, leaves=tuple(found))
        return origin._replace(manifest=Manifest(inventory), part=self.leaves.keys())


def find_holders(run: Place, manifest: Manifest, frozen: Mapping[Path, Leaf]) -> list[Held]:
    """`frozen` has leaves of the manifest, under any paths. Those without a holder are left out."""
    manifest_in = functools.cache(functools.partial(manifest_of, run))
    groups: dict[tuple[str, bool], dict[Path, Holder]] = collections.defaultdict(dict)
    for path, leaf in frozen.items():
        holder = manifest.history.frozen.holders.get(leaf.path)
        visited = set()
        # Without the name of an array, it is found by its checksum, perhaps in a still older step.
        while holder is not None and not holder.disk and holder.step not in visited:
            visited.add(holder.step)
            holder = _look_in(manifest_in(holder.step), holder, leaf)
        if holder is not None:
            groups[holder.step, bool(holder.disk)][path] = holder
    return [Held(run / step, leaves) for (step, _), leaves in groups.items()]


def _look_in(manifest: Manifest | None, holder: Holder, leaf: Leaf) -> Holder | None:
    found = find_counterparts(manifest.inventory.leaves, [leaf]) if manifest else {}
    if manifest is None or leaf.path not in found:
        return holder
    stored = found[leaf.path]
    if stored.disk is not None:
        return Holder(holder.step, stored.disk)
    return manifest.history.frozen.holders.get(stored.path)


def manifest_of(run: Place, step: str) -> Manifest | None:
    """None if it is gone, or if its manifest is damaged. Another writer's has no checksums."""
    place = run / step
    is_folder = place.list() is not None
    if Run(run.url).commits.status(place, is_folder) is not Status.COMMITTED:
        return None
    try:
        return readers.describe(place).manifest
    except DamageError:
        return None


def open_holders(
    origin: Origin, frozen: Mapping[Path, Leaf], like: Inventory
) -> Iterator[tuple[Held, Origin]]:
    """For a tool, which needs no other host. A holder that is gone is passed over."""
    assert origin.copy is not None
    run = origin.copy.place.parent
    for held in find_holders(run, origin.manifest, frozen):
        if manifest_of(run, held.place.name) is not None:
            yield (
                held,
                read_copy(Copy(held.place), functools.partial(held.view, like=like), hosts.alone),
            )
